import asyncio
from secrets import token_hex

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from prometheus_client import CollectorRegistry
from sqlalchemy import create_engine

import mqkit
from contract_tests.waiting import wait_until
from mqkit.otel import Tracing
from mqkit.prometheus import Depth, Metrics
from mqkit.sql import Outbox, Relay, create_tables

TWO_ATTEMPTS = mqkit.Retry(attempts=2, delay=0)


class SpanRecorder:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = provider.get_tracer("test").start_as_current_span
        self.observer = Tracing(provider)

    def wait_for_spans(self, name, count=1):
        def find_spans():
            return [span for span in self._exporter.get_finished_spans() if span.name == name]

        wait_until(lambda: len(find_spans()) >= count)
        return find_spans()


@pytest.fixture
def traces():
    return SpanRecorder()


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def broker(traces, registry):
    observers = [traces.observer, Metrics(registry)]
    with mqkit.connect(f"memory://{token_hex(4)}", observers=observers) as broker:
        yield broker


@pytest.mark.parametrize("envelope", [True, False])
def test_a_trace_continues_from_the_send_through_a_retry(broker, traces, envelope):
    topic = mqkit.Topic("orders", groups=["billing"], envelope=envelope)

    def bill_order(message):
        with traces.span("charge", attributes={"tenant": baggage.get_baggage("tenant")}):
            pass
        if message.attempt == 1:
            raise TimeoutError("password=s3cret")

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with traces.span("checkout") as checkout:
        receipt = broker.producer(topic).send(1)
    context.detach(token)
    broker.consumer(topic, group="billing", retry=TWO_ATTEMPTS).start(bill_order)

    (create,) = traces.wait_for_spans("create orders")
    first, second = traces.wait_for_spans("process orders", 2)
    assert create.parent == checkout.get_span_context()
    assert (create.kind, first.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert first.parent.span_id == second.parent.span_id == create.context.span_id
    assert second.context.trace_id == create.context.trace_id
    assert [span.parent for span in traces.wait_for_spans("charge")] == [
        first.context,
        second.context,
    ]
    assert traces.wait_for_spans("charge")[0].attributes["tenant"] == "acme"
    assert first.status.status_code is StatusCode.ERROR
    assert first.attributes["error.type"] == "TimeoutError" and "s3cret" not in first.to_json()
    assert dict(second.attributes) == {
        "messaging.system": "mqkit",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "orders",
        "messaging.consumer.group.name": "billing",
        "messaging.message.id": receipt.id,
        "mqkit.attempt": 2,
    }


def test_a_trace_continues_through_the_outbox(broker, traces, tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    create_tables(engine)
    with traces.span("checkout") as checkout, engine.begin() as connection:
        Outbox(observers=[traces.observer]).add(connection, "jobs", 1)
    assert Relay(broker, engine).drain() == 1
    engine.dispose()
    broker.consumer("jobs").start(lambda message: None)
    (span,) = traces.wait_for_spans("process jobs")
    assert span.context.trace_id == checkout.get_span_context().trace_id


def test_a_batch_links_to_each_of_its_senders(broker, traces):
    broker.producer("jobs").send_batch([1, 2, 3])
    broker.consumer("jobs").start_batches(lambda messages: None, size=3, wait=60)
    (span,) = traces.wait_for_spans("process jobs")
    senders = {create.context.span_id for create in traces.wait_for_spans("create jobs", 3)}
    assert {link.context.span_id for link in span.links} == senders
    assert (span.parent, span.attributes["messaging.batch.message_count"]) == (None, 3)


def test_concurrent_async_handlers_each_keep_their_own_trace(broker, traces):
    barrier, trace_ids = asyncio.Barrier(2), {}

    async def handle_message(message):
        await barrier.wait()
        trace_ids[message.headers["traceparent"][3:35]] = trace.get_current_span().context.trace_id

    broker.producer("jobs").send_batch([1, 2])
    broker.consumer("jobs", concurrency=2).start(handle_message)
    traces.wait_for_spans("process jobs", 2)
    assert len(trace_ids) == 2 and all(
        int(sent, 16) == current for sent, current in trace_ids.items()
    )


def test_a_malformed_traceparent_starts_a_new_trace(broker, traces):
    broker.producer("jobs").send(1, headers={"traceparent": "nonsense"})
    broker.consumer("jobs").start(lambda message: None)
    (span,) = traces.wait_for_spans("process jobs")
    assert span.parent is None and not span.links


def test_metrics_count_each_outcome(broker, registry):
    queue = mqkit.Queue("jobs", dedupe=True)
    registry.register(Depth(lambda: {("jobs", None): broker.stats(queue)}))

    def get_sample(name, **labels):
        return registry.get_sample_value(f"mqkit_{name}", {"destination": "jobs", **labels})

    producer = broker.producer(queue)
    producer.send_batch([mqkit.Outgoing(1, id="a"), mqkit.Outgoing(1, id="a"), 0])
    assert (get_sample("sent_total"), get_sample("depth", group="", state="ready")) == (3, 3)
    with broker.consumer(queue, retry=TWO_ATTEMPTS).start(lambda message: 1 / message.payload):
        wait_until(lambda: broker.stats(queue) == mqkit.Stats(0, 0, 0, 1))
    for outcome in ("handled", "retried", "dead_lettered", "duplicates"):
        assert get_sample(f"{outcome}_total", group="") == 1
    for timing in ("handler_seconds", "message_age_seconds"):
        assert (
            get_sample(f"{timing}_count", group="") == 3
            and get_sample(f"{timing}_sum", group="") > 0
        )


def test_observers_on_one_registry_share_their_counts(registry):
    for count in (1, 2):
        Metrics(registry).sent("jobs", count)
    assert registry.get_sample_value("mqkit_sent_total", {"destination": "jobs"}) == 3
