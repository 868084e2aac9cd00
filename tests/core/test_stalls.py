"""Each stall reaches the log and the observers, and a message never overlaps its own run."""

import asyncio
import threading
import time
from dataclasses import dataclass

import pytest
from prometheus_client import CollectorRegistry

import mqkit
from mqkit._engine.consume import runner, stall_detector
from mqkit.adapter import Polls
from mqkit.prometheus import Metrics


@mqkit.schema("job", version=1)
@dataclass
class Job:
    number: int


@mqkit.schema("job", version=2)
@dataclass
class NewerJob:
    number: int


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def broker(url, registry, monkeypatch):
    for name in ("_BLOCKED_LOOP_DELAY", "_OVERDUE_DELAY", "_FULL_BUFFER_DELAY"):
        monkeypatch.setattr(stall_detector, name, 0.3)
    with mqkit.connect(url, observers=[Metrics(registry)]) as broker:
        yield broker


@pytest.fixture
def gate(broker):
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def wait_for_stall(registry, caplog, wait_until):
    """A function that waits for the metric of `reason`, and returns that stall's log text."""

    def wait_for_count(reason, count):
        labels = {"destination": "q", "group": "", "reason": reason}
        wait_until(lambda: registry.get_sample_value("mqkit_stalled_messages", labels) == count)
        return next(text for text in caplog.messages if f"is stalled ({reason})" in text)

    return wait_for_count


def test_a_retry_waits_for_the_thread_of_its_timed_out_run(
    broker, gate, wait_for_stall, wait_until, wait_until_empty, monkeypatch
):
    monkeypatch.setattr(runner, "_STUCK_DELAY", 0.5)
    events = []

    def hang_once(message):
        events.append("start")
        gate.wait()
        events.append("end")

    broker.producer("q").send(1, id="hung")
    consumer = broker.consumer("q", max_runtime=0.2, retry=mqkit.Retry(100, delay=0))
    consumer.start(hang_once)
    assert "'hung'" in wait_for_stall("handler_overdue", 1)
    wait_until(lambda: consumer.stuck)

    gate.set()
    wait_until_empty(broker, "q")
    wait_for_stall("handler_overdue", 0)
    assert events == ["start", "end", "start", "end"] and not consumer.stuck


def test_a_refused_extension_is_reported_and_the_redelivery_waits(
    broker, gate, proxy, wait_for_stall, wait_until, wait_until_empty
):
    refusals, events = [mqkit.ConfigError("access denied")], []

    def subscribe(adapter, *args):
        def extend(deliveries):
            if not (deliveries and refusals):
                return inner.extend(deliveries)
            return dict.fromkeys(range(len(deliveries)), refusals.pop())

        subscriptions.append(inner := adapter.subscribe(*args))
        return proxy(inner, extend=extend)

    def run_slowly(message):
        events.append(message)
        gate.wait()
        events.append("end")

    subscriptions = []
    broker._handle.wrap_adapter(lambda a: proxy(a, subscribe=lambda *args: subscribe(a, *args)))
    broker.producer("q").send(1, id="slow")
    broker.consumer("q", lease=3, concurrency=2).start(run_slowly)
    text = wait_for_stall("lease_lost", 1)
    assert "access denied" in text and "'slow'" in text

    subscriptions[0].release([events[0]._state.delivery])  # As when the lease expires.
    wait_until(lambda: broker.stats("q").delayed)
    gate.set()
    wait_until_empty(broker, "q")
    assert [event == "end" for event in events] == [False, True, False, True]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_blocked_loop_times_out_only_the_handler_that_blocks_it(
    broker, gate, wait_for_stall, wait_until, wait_until_empty, is_wrapped
):
    started = []

    async def block_in_subtask():
        gate.wait()

    async def handle_message(message):
        started.append(message.id)
        while len(started) < 5 or (message.id != "blocker" and not gate.is_set()):
            await asyncio.sleep(0.001)
        if message.id == "blocker":
            await asyncio.create_task(block_in_subtask())

    broker.producer("q").send_batch([*range(4), mqkit.Outgoing(4, id="blocker")])
    consumer = broker.consumer("q", max_runtime=2, concurrency=5, retry=mqkit.Retry(attempts=1))
    consumer.start((lambda message: handle_message(message)) if is_wrapped else handle_message)
    assert wait_for_stall("loop_blocked", 1).endswith("Messages: 'blocker'")
    wait_until(lambda: broker.stats("q").dead)
    time.sleep(0.5)  # Time for the others to time out, if the blocked time counted.

    gate.set()
    wait_until_empty(broker, "q", dead=1)
    assert [entry.id for entry in broker.dead_letters("q")] == ["blocker"]
    wait_for_stall("loop_blocked", 0)


def test_a_buffer_that_is_full_of_blocked_messages_names_the_blocker(broker, wait_for_stall):
    queue = mqkit.Queue("q", ordered=True)
    broker.producer(queue).send_batch(mqkit.Outgoing(n, id=f"m{n}", key="k") for n in range(20))
    consumer = broker.consumer(queue, prefetch=10).start(lambda message: message.defer(600))
    assert wait_for_stall("buffer_full", 1).endswith("Messages: 'm0'")
    assert not consumer.stuck

    consumer.stop()
    wait_for_stall("buffer_full", 0)


def test_messages_that_wait_for_a_newer_worker_are_reported(broker, wait_for_stall):
    broker.producer(mqkit.Queue("q", NewerJob)).send_batch(NewerJob(n) for n in range(200))
    broker.consumer(mqkit.Queue("q", Job)).start(print)
    assert '"job" v2, newer than v1' in wait_for_stall("unknown_schema", 200)


def test_an_open_breaker_is_reported(broker, wait_for_stall):
    broker.producer("q").send_batch(range(5))
    breaker = mqkit.CircuitBreaker(min_calls=2, reset_timeout=600)
    broker.consumer("q", circuit_breaker=breaker).start(lambda message: 1 / 0)
    assert "circuit breaker is open" in wait_for_stall("circuit_open", 1)


def test_an_unexpected_exception_in_a_long_poll_reaches_the_receiver():
    results = [["delivery"], KeyError("a bug")]

    def fetch_deliveries(poll):
        if isinstance(result := results.pop(), Exception):
            raise result
        return result

    def take_deliveries():
        return polls.take(1, 60, lambda in_flight: None if in_flight else 1)

    polls = Polls("polls", 60, fetch_deliveries, release=print)
    with pytest.raises(KeyError, match="a bug"):
        take_deliveries()
    assert take_deliveries() == ["delivery"]


def test_a_thread_that_a_cancelled_handler_started_counts_as_its_run(
    broker, gate, wait_for_stall, wait_until_empty
):
    runs = []

    async def hang_in_thread(message):
        runs.append(gate.is_set())
        await asyncio.to_thread(gate.wait)

    broker.producer("q").send(1, id="hung")
    broker.consumer("q", max_runtime=0.2, retry=mqkit.Retry(100, delay=0)).start(hang_in_thread)
    assert "'hung'" in wait_for_stall("handler_overdue", 1)
    gate.set()
    wait_until_empty(broker, "q")
    assert runs == [False, True]
