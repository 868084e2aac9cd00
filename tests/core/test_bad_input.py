import importlib.metadata
import traceback
from datetime import UTC, datetime, timedelta

import pytest

import mqkit
from mqkit import ConfigError, PayloadError, Queue, Retry, Topic
from mqkit._engine import adapter_handle


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("nats://localhost", "no adapter is installed for nats://.*redis://"),
        ("localhost:6379", "not of the form"),
        ("memory://?colour=red", "no option 'colour'"),
        ("memory://?timeout=soon", "number of seconds"),
        ("memory://?timeout=1&timeout=2", "twice"),
        ("memory://host:port", "not of the form"),
        (None, "no broker URL"),
        (6379, "must be a str"),
    ],
)
def test_connect_names_the_cause_of_an_invalid_url(url, cause, monkeypatch):
    monkeypatch.delenv("MQKIT_URL", raising=False)
    with pytest.raises(ConfigError, match=cause):
        mqkit.connect(url)


@pytest.mark.parametrize(
    "url",
    [
        "nats://user:hunter2@host",
        "memory://user:hunter2/x@host",
        "memory://user:hunter2#x@host",
        "memory://user:hunter2?x@host",
        "memory://user:hunter2",
        "memory://a,user:hunter2@b:x",
        "memory://host?password=hunter2",
        "memory://host?timeout=hunter2",
    ],
)
def test_the_error_for_an_invalid_url_omits_its_password(url):
    with pytest.raises(ConfigError) as raised:
        mqkit.connect(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value, limit=0))


def test_a_missing_client_library_names_the_extra(monkeypatch):
    entry_point = importlib.metadata.EntryPoint("amqp", "mqkit_absent:Adapter", "mqkit.adapters")
    monkeypatch.setattr(adapter_handle, "_get_entry_points", lambda group: {"amqp": entry_point})
    with pytest.raises(ConfigError, match=r"python-mqkit\[absent\]"):
        mqkit.connect("amqp://localhost")


@pytest.mark.parametrize(
    "name", ["", "a.b", "9lives", "a--b", "a_", "é", "a b", "a\n", "a" * 65, 5]
)
def test_a_name_that_is_invalid_on_any_broker_is_refused(name):
    with pytest.raises(ConfigError, match="not a queue name"):
        Queue(name)


@pytest.mark.parametrize(
    ("create", "cause"),
    [
        (lambda: Queue("q", ordered=True, priorities=2), "ordered and have priorities"),
        (lambda: Queue("q", dedupe=0), "dedupe must be above zero"),
        (lambda: Queue("q", dedupe="1h"), "seconds or a timedelta"),
        (lambda: Queue("q", max_depth=0), "max_depth"),
        (lambda: Queue("q", codec=object()), "codec"),
        (lambda: Topic("t", groups="billing"), "must be a list"),
        (lambda: Topic("t", groups=["a", mqkit.Group("a")]), "twice"),
        (lambda: Retry(attempts=0), "counts every run"),
        (lambda: Retry(delay=float("nan")), "Retry delay"),
        (lambda: Retry(delays=[1], factor=3), "either delays"),
        (lambda: Retry(on=ValueError()), "exception classes"),
        (lambda: mqkit.connect("memory://", colour="red"), "no option 'colour'"),
        (lambda: mqkit.connect("memory://", namespace="a.b"), "namespace name"),
    ],
)
def test_an_invalid_definition_is_refused_at_construction(create, cause):
    with pytest.raises(ConfigError, match=cause):
        create()


@pytest.mark.parametrize(
    ("destination", "options", "cause"),
    [
        ("q", {"group": "g"}, "has no groups"),
        (Topic("t"), {}, "needs a group"),
        ("q", {"concurency": 2}, "no option 'concurency'"),
        ("q", {"concurrency": 0}, "concurrency"),
        ("q", {"retry": 3}, "mqkit.Retry"),
        ("q", {"lease": 0.001}, "lease must be"),
        ("q", {"delivery": "exactly_once"}, "delivery must be one of"),
        ("q", {"delivery": "at_most_once", "retry": Retry(3)}, "never retries"),
        ("q", {"rate_limit": 0}, "rate_limit"),
    ],
)
def test_an_invalid_consumer_option_is_refused_before_start(broker, destination, options, cause):
    with pytest.raises(ConfigError, match=cause):
        broker.consumer(destination, **options)


@pytest.mark.parametrize(
    ("destination", "options", "cause"),
    [
        ("q", {"idempotency_key": "k"}, "needs dedupe"),
        ("q", {"priority": 1}, "needs priorities"),
        (Queue("q", priorities=2), {"priority": 2}, "from 0 to 1"),
        (Queue("q", ordered=True), {}, "needs a key"),
        (Queue("q", ordered=True), {"key": "k", "delay": 1}, "would reorder"),
        ("q", {"at": datetime(2030, 1, 1)}, "time zone"),
        ("q", {"at": datetime.now(UTC), "delay": 1}, "either"),
        ("q", {"delay": -1}, "zero or more"),
        ("q", {"delay": 5, "ttl": timedelta(seconds=5)}, "longer than the delay"),
        ("q", {"key": 7}, "key must be a str"),
        ("q", {"id": "x" * 513}, "1 to 512"),
        ("q", {"headers": {"n": 1}}, "header 'n'"),
        ("q", {"dealy": 1}, "no option 'dealy'"),
        (Queue("q", envelope=False), {"headers": {"mqkit": "x"}}, "reserved"),
    ],
)
def test_an_invalid_send_option_is_refused(broker, destination, options, cause):
    with pytest.raises(ConfigError, match=cause):
        broker.producer(destination).send(1, **options)


def create_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (object(), "no JSON form"),
        ({"price": [float("nan")]}, "cannot hold the number nan"),
        (float("inf"), "cannot hold the number inf"),
        ("\ud800", "surrogates"),
        (create_nested_list(100_000), "nested"),
    ],
    ids=["object", "nan", "infinity", "surrogate", "deep"],
)
def test_a_payload_that_does_not_round_trip_is_refused(broker, payload, cause):
    broker.declare("q")
    with pytest.raises(PayloadError, match=cause):
        broker.producer("q").send(payload)
    assert broker.stats("q").ready == 0


def test_a_closed_broker_raises_closed(url):
    with mqkit.connect(url) as broker:
        producer = broker.producer("q")
        producer.send(1)
    for call in (
        lambda: producer.send(2),
        lambda: producer.send_nowait(2),
        lambda: broker.stats("q"),
    ):
        with pytest.raises(mqkit.Closed):
            call()


def test_a_generator_is_refused_as_a_handler(broker):
    def handle_message(message):
        yield

    with pytest.raises(ConfigError, match="generator"):
        broker.consumer("q").start(handle_message)


async def return_false(*arguments):
    return False


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("action", ["purge", "redrive"])
@pytest.mark.parametrize("where", [return_false, lambda entry: return_false()])
def test_an_async_filter_is_refused_and_selects_nothing(broker, wait_until_empty, action, where):
    broker.producer("q").send(1)
    with broker.consumer("q").start(lambda message: message.dead_letter()):
        wait_until_empty(broker, "q", dead=1)
    with pytest.raises(ConfigError, match="where must"):
        getattr(broker.dead_letters("q"), action)(where=where)
    assert broker.stats("q") == mqkit.Stats(0, 0, 0, 1)


def test_an_async_key_function_or_observer_method_is_refused(broker):
    class Counter(mqkit.Observer):
        settled = return_false

    with pytest.raises(ConfigError, match="idempotency_key must be a plain function"):
        broker.consumer("q", idempotency_key=return_false)
    with pytest.raises(ConfigError, match=r"Counter\.settled must be a plain function"):
        mqkit.connect("memory://", observers=[Counter()])


def test_queue_full_names_the_group_with_the_largest_backlog(broker):
    producer = broker.producer(Topic("t", groups=["abandoned"], max_depth=1))
    producer.send(1)
    with pytest.raises(mqkit.QueueFull, match='in group "abandoned"'):
        producer.send(2)
