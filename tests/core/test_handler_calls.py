"""Any callable works as a handler, and a message is acked only after the handler's body ended."""

import asyncio
import contextlib
import contextvars
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import mqkit
import mqkit.aio

ONCE = mqkit.Retry(attempts=1)
tenant = contextvars.ContextVar("tenant", default=None)


@dataclass
class Placed:
    number: int


@dataclass
class Cancelled:
    number: int


def wrap_plain(function):
    return functools.wraps(function)(lambda message: function(message))


def wrap_async_without_await(function):
    async def call_function(message):
        return function(message)

    return call_function


def wrap_in_executor(function):
    def submit_call(message):
        executor = ThreadPoolExecutor(1)
        future = executor.submit(asyncio.run, function(message))
        executor.shutdown(wait=False)
        return future

    return submit_call


def wrap_in_task(function):
    async def create_task(message):
        return asyncio.create_task(function(message))

    return create_task


def wrap_in_object(function):
    class Callable:
        def __call__(self, message):
            return function(message)

    return Callable()


WRAPPERS = [wrap_plain, wrap_async_without_await, wrap_in_task, wrap_in_object, functools.partial]


@pytest.fixture(params=["sync", "async"])
def consume_until(request, url, broker, wait_until):
    """Run a handler on queue "q", through the sync or the async API, until a condition holds."""

    async def consume_async(handler, condition, options):
        async with mqkit.aio.connect(url) as async_broker:
            await async_broker.consumer("q", **options).start(handler)
            await asyncio.to_thread(wait_until, condition)

    def consume_messages(handler, condition, **options):
        if request.param == "async":
            asyncio.run(consume_async(handler, condition, options))
        else:
            with broker.consumer("q", **options).start(handler):
                wait_until(condition)

    return consume_messages


@pytest.mark.parametrize("kind", ["plain", "async", "wrapped"])
def test_each_call_has_its_own_context(broker, consume_until, kind):
    seen = []

    def handle_plain(message):
        seen.append(tenant.get())
        tenant.set(message.payload)

    async def handle_async(message):
        await asyncio.sleep(0)
        handle_plain(message)

    handler = {"plain": handle_plain, "async": handle_async, "wrapped": wrap_plain(handle_async)}
    broker.producer("q").send_batch(["a", "b", "c"])
    with tenant.set("at start"):
        consume_until(handler[kind], lambda: len(seen) == 3)
    assert seen == ["at start"] * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_each_batch_has_its_own_context(broker, wait_until, is_async):
    seen = []

    def handle_batch(messages):
        seen.append(tenant.get())
        tenant.set("leaked")

    broker.producer("q").send_batch(range(3))
    handler = wrap_async_without_await(handle_batch) if is_async else handle_batch
    broker.consumer("q").start_batches(handler, size=1)
    wait_until(lambda: len(seen) == 3)
    assert seen == [None] * 3


def test_a_plain_wrappers_context_reaches_its_async_handler(broker, consume_until):
    seen = []

    async def handle_message(message):
        seen.append(tenant.get())

    def set_tenant(message):
        tenant.set(message.payload)
        return handle_message(message)

    broker.producer("q").send("a")
    consume_until(set_tenant, lambda: seen)
    assert seen == ["a"]


def test_each_async_call_has_its_own_task(broker, consume_until):
    tasks = []

    async def handle_message(message):
        tasks.append(asyncio.current_task())

    broker.producer("q").send_batch(range(3))
    consume_until(handle_message, lambda: len(tasks) == 3)
    assert len(set(tasks)) == 3


def test_all_async_handlers_of_a_process_share_one_loop(broker, wait_until):
    app, loops = mqkit.App(), []
    events = mqkit.Queue("events", Placed | Cancelled)

    async def record_loop(message):
        loops.append(asyncio.get_running_loop())

    @app.handler(events)
    async def handle_placed(message: mqkit.Message[Placed]):
        await record_loop(message)

    @app.handler(events)
    def handle_cancelled(message: mqkit.Message[Cancelled]):
        pass

    app.handler("first")(record_loop)
    app.handler("second")(wrap_plain(record_loop))
    broker.producer(events).send_batch([Placed(1), Cancelled(1), Placed(2)])
    for name in ("first", "second", "outside"):
        broker.producer(name).send_batch(range(2))
    with app.start(broker), broker.consumer("outside").start(record_loop):
        wait_until(lambda: len(loops) == 8)
    assert len(set(loops)) == 1


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_async_handler_is_cancelled_at_max_runtime(broker, consume_until, wrap):
    cancelled = threading.Event()

    async def hang_forever(message):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    broker.producer("q").send(1)
    consume_until(wrap(hang_forever), cancelled.is_set, max_runtime=0.05, retry=ONCE)
    assert [entry.reason for entry in broker.dead_letters("q").list()] == ["timeout"]


@pytest.mark.parametrize("wrap", [*WRAPPERS, wrap_in_executor])
def test_a_wrapped_handler_runs_to_its_end_before_the_settlement(broker, consume_until, wrap):
    async def fail_late(message):
        await asyncio.sleep(0.01)
        raise ValueError("late")

    broker.producer("q").send(1)
    consume_until(wrap(fail_late), lambda: broker.stats("q").dead, retry=ONCE)
    assert [entry.error for entry in broker.dead_letters("q").list()] == ["ValueError: late"]


def yield_message(message):
    yield message


async def yield_message_async(message):
    yield message


@pytest.mark.parametrize(
    "handler",
    [
        wrap_plain(yield_message),
        wrap_plain(yield_message_async),
        wrap_async_without_await(yield_message),
        contextlib.contextmanager(yield_message),
    ],
)
def test_a_generator_that_never_ran_is_not_acked(broker, consume_until, handler):
    broker.producer("q").send(1)
    consume_until(handler, lambda: broker.stats("q").dead, retry=ONCE)
    assert "without running it" in broker.dead_letters("q").list()[0].error


def test_a_handler_may_return_a_generator_expression(broker, wait_until_empty):
    broker.producer("q").send([1])
    broker.consumer("q", retry=ONCE).start(lambda message: (n for n in message.payload))
    wait_until_empty(broker, "q")


@pytest.mark.parametrize("error", [SystemExit(2), KeyboardInterrupt()])
@pytest.mark.parametrize("wrap", [lambda handler: handler, wrap_plain])
def test_an_exit_in_a_subtask_fails_only_its_message(broker, consume_until, error, wrap):
    handled = []

    async def exit_process():
        raise error

    async def handle_message(message):
        if message.payload == "bad":
            await asyncio.gather(exit_process())
        handled.append(message.payload)

    broker.producer("q").send_batch(["bad", "good"])
    consume_until(wrap(handle_message), lambda: handled and broker.stats("q").dead, retry=ONCE)
    assert handled == ["good"]
    assert broker.dead_letters("q").list()[0].error.startswith(type(error).__name__)


def test_an_exit_in_a_loop_callback_does_not_end_the_shared_loop(broker, wait_until_empty):
    async def handle_message(message):
        asyncio.get_running_loop().call_soon(sys.exit)
        await asyncio.sleep(0.01)

    broker.producer("q").send_batch(range(2))
    broker.consumer("q", retry=ONCE).start(handle_message)
    wait_until_empty(broker, "q")


@pytest.mark.parametrize(
    ("errors", "policy", "attempts", "reason"),
    [
        ([ConnectionError()], {"on": OSError}, 3, "failed"),
        ([ConnectionError(), TimeoutError()], {"on": OSError}, 3, "failed"),
        ([ConnectionError(), KeyError()], {"on": OSError}, 1, "failed"),
        ([KeyError()], {"on": ExceptionGroup}, 3, "failed"),
        ([PermissionError()], {"not_on": PermissionError}, 1, "failed"),
        ([ExceptionGroup("", [PermissionError()])], {"not_on": PermissionError}, 1, "failed"),
        ([KeyError(), mqkit.Reject("no")], {}, 1, "no"),
        ([mqkit.RetryLater(0)], {"on": OSError}, 3, "failed"),
    ],
)
def test_the_members_of_an_exception_group_decide(
    broker, wait_until, errors, policy, attempts, reason
):
    async def raise_error(error):
        raise error

    async def handle_message(message):
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(raise_error(error))

    broker.producer("q").send(1)
    broker.consumer("q", retry=mqkit.Retry(3, delay=0, **policy)).start(handle_message)
    (entry,) = wait_until(broker.dead_letters("q").list)
    assert (entry.attempts, entry.reason) == (attempts, reason)


def test_retry_later_in_an_exception_group_sets_the_delay(mqkit_broker):
    app, attempts = mqkit.App(), []

    @app.handler("q", retry=mqkit.Retry(delay=1))
    def handle_message(message):
        attempts.append(message.attempt)
        raise ExceptionGroup("", [mqkit.RetryLater(600), mqkit.RetryLater(5)])

    mqkit_broker.producer("q").send(1)
    mqkit_broker.drain(app, advance=599)
    assert attempts == [1]
    mqkit_broker.drain(app, advance=2)
    assert attempts == [1, 2]


def take_two(message, database): ...
def take_none(): ...
def take_keyword(message, *, database): ...


@pytest.mark.parametrize("handler", [take_two, take_none, take_keyword])
def test_a_handler_with_a_wrong_signature_is_refused_at_start(broker, handler):
    app = mqkit.App()
    app.handler("q")(handler)
    with pytest.raises(mqkit.ConfigError, match="must take a message"):
        app.start(broker)
    with pytest.raises(mqkit.ConfigError, match="must take a message"):
        broker.consumer("q").start_batches(handler)


def test_a_decorator_or_middleware_may_supply_further_arguments(broker, wait_until_empty):
    def inject_database(function):
        return functools.wraps(function)(lambda message: function(message, "database"))

    for handler, middleware in ((inject_database(take_two), None), (take_two, [inject_database])):
        broker.producer("q").send(1)
        with broker.consumer("q", retry=ONCE, middleware=middleware).start(handler):
            wait_until_empty(broker, "q")


def test_a_message_exposes_only_its_documented_members(broker, wait_until):
    messages = []
    broker.producer("q").send(1)
    broker.consumer("q").start(messages.append)
    (message,) = wait_until(lambda: messages)
    assert type(message) is mqkit.Message
    assert {name for name in dir(message) if not name.startswith("_")} == {
        *("ack", "attempt", "body", "cancelled", "dead_letter", "destination", "group"),
        *("has_stable_key", "headers", "id", "idempotency_key", "key", "namespace", "payload"),
        *("defer", "retry", "sent_at", "type", "version"),
    }


@pytest.mark.parametrize("name", ["session", "outcome", "result", "note"])
def test_assigning_an_attribute_fails_only_that_message(broker, wait_until_empty, name):
    broker.producer("q").send_batch(range(3))
    consumer = broker.consumer("q", retry=ONCE).start(lambda m: m.payload or setattr(m, name, 1))
    wait_until_empty(broker, "q", dead=1)
    assert consumer.connected
    assert broker.dead_letters("q").list()[0].error.startswith("AttributeError")


def test_threads_start_on_first_use(broker, wait_until_empty):
    def list_thread_roles():
        names = [thread.name for thread in threading.enumerate()]
        return sorted(name.removeprefix("mqkit-lazy-") for name in names if "-lazy-" in name)

    broker.consumer("lazy", concurrency=50).start(lambda message: None)
    assert list_thread_roles() == ["leases", "receiver", "timers"]
    broker.producer("lazy").send(1)
    wait_until_empty(broker, "lazy")
    assert list_thread_roles() == ["leases", "receiver", "settler", "timers", "worker"]


def test_a_handler_can_close_its_broker_when_threads_inherit_contexts(python):
    process = python("""
        import os, subprocess, sys
        subprocess.run([sys.executable, "-X", "thread_inherit_context=1", "-c", '''if True:
            import threading, mqkit
            started, start = [], threading.Thread.start
            threading.Thread.start = lambda thread: (started.append(thread.name), start(thread))
            broker = mqkit.connect("memory://")
            broker.producer("q").send(1)
            broker.consumer("q").run(lambda message: broker.close())
            print(started.count("mqkit-close"))
        '''])
    """)
    assert process.stdout == "1\n", process.stderr


def test_a_cpu_bound_child_of_a_handler_ends_on_sigterm(python):
    process = python("""
        import os, signal, mqkit

        def handle_message(message):
            reader, writer = os.pipe()
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                os.write(writer, b".")
                while True:
                    pass
            os.read(reader, 1)
            os.kill(pid, signal.SIGTERM)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            consumer.stop()

        broker = mqkit.connect("memory://")
        broker.producer("q").send(1)
        consumer = broker.consumer("q")
        consumer.run(handle_message)
    """)
    assert process.stdout == "-15\n", process.stderr
