"""What a producer refuses, and what it must not accumulate."""

import asyncio
import dataclasses
import gc
import json
import pickle
import sys
import threading
import time
import weakref
from itertools import count

import pytest

import mqkit
import mqkit.aio
from mqkit._wire.envelope import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from mqkit.outgoing import Encoder


@dataclasses.dataclass
class Row:
    value: object


class JsonCodec:
    content_type = "application/x-json"

    def __init__(self):
        self.payloads = []

    def encode(self, payload):
        self.payloads.append(payload)
        return json.dumps(payload).encode()

    def decode(self, data, payload_type):
        return json.loads(data)


@pytest.fixture(params=["sync", "async"])
def call(request, broker):
    """Calls a method of a new sync or async producer, and waits for the outcome."""

    def call_sync(destination, method, *args, **options):
        result = getattr(broker.producer(destination), method)(*args, **options)
        return result.result() if method == "send_nowait" else result

    async def call_async(destination, method, *args, **options):
        producer = mqkit.aio.Broker(broker).producer(destination)
        return await getattr(producer, method)(*args, **options)

    if request.param == "sync":
        return call_sync
    return lambda *args, **options: asyncio.run(call_async(*args, **options))


def fail_sends(broker, proxy, error_class):
    def send(*args):
        raise error_class("refused")

    broker._handle.wrap_adapter(lambda adapter: proxy(adapter, send=send))


def test_send_is_refused_after_a_close_that_overlapped_the_first_declare(broker):
    producer = broker.producer("q")
    producer.send_nowait(1)
    broker.close()
    with pytest.raises(mqkit.Closed):
        producer.send(2)


def test_a_codec_built_for_each_send_is_used_and_then_released(broker, call):
    threads, codecs = set(threading.enumerate()), weakref.WeakSet()
    for index in range(50):
        codecs.add(codec := JsonCodec())
        call(mqkit.Queue("q", codec=codec), "send", index)
        assert codec.payloads == [index]
    gc.collect()
    assert len(set(threading.enumerate()) - threads) <= 3
    assert len(codecs) <= 10
    consumer = iter(broker.consumer(mqkit.Queue("q", codec=JsonCodec()), prefetch=64))
    assert [next(consumer).payload for _ in range(50)] == list(range(50))


def test_objects_that_own_connections_refuse_pickling(broker, call):
    async_broker = mqkit.aio.Broker(broker)
    for each in (broker, async_broker, broker.producer("q"), async_broker.producer("q")):
        with pytest.raises(mqkit.ConfigError, match=r"mqkit\.connect\(\)"):
            pickle.dumps(each)
    with pytest.raises(mqkit.ConfigError, match=r"receipt\.id"):
        pickle.dumps(call("q", "send", 1))


def test_async_send_nowait_raises_for_a_failed_key_until_flush(broker):
    async def main():
        queue = mqkit.Queue("q", ordered=True, max_depth=1)
        producer = mqkit.aio.Broker(broker).producer(queue)
        await producer.send(0, key="a")
        await asyncio.wait([producer.send_nowait(1, key="a")])
        with pytest.raises(mqkit.Unavailable, match=r"key 'a' in order.*flush\(\)"):
            producer.send_nowait(2, key="a")
        with pytest.raises(mqkit.QueueFull):
            await producer.flush()
        with pytest.raises(mqkit.QueueFull):
            await producer.send_nowait(1, key="a")

    asyncio.run(main())


@pytest.mark.parametrize("options", [{"envelope": False}, {"address": "q"}], ids=str)
def test_a_delay_that_other_services_would_not_see_is_refused(broker, call, proxy, options):
    delays = []

    def replace_limits(adapter, channel):
        limits = adapter.limits(channel)
        return dataclasses.replace(limits, max_send_delay=900, delay_steps=(1, 4, 16))

    def send(channel, records, timeout):
        delays.extend(record.delay for record in records)
        return {}

    broker.declare("q")
    broker._handle.wrap_adapter(
        lambda a: proxy(a, limits=lambda c: replace_limits(a, c), send=send)
    )
    queue = mqkit.Queue("q", **options)
    for method in ("send", "send_nowait"):
        with pytest.raises(mqkit.ConfigError, match="at most 900 s"):
            call(queue, method, 1, delay=901)
    with pytest.raises(mqkit.BatchError, match="at most 900 s"):
        call(queue, "send_batch", [mqkit.Outgoing(1, delay=901)])
    call(queue, "send", 1, delay=900)
    assert delays == [900]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({str(index): "" for index in range(MAX_HEADER_COUNT + 1)}, "4,097 headers"),
        ({"a": "é" * (MAX_HEADER_BYTES // 2)}, "1,048,577 bytes"),
    ],
    ids=["count", "size"],
)
def test_headers_past_the_limits_are_refused(call, headers, cause):
    with pytest.raises(mqkit.MessageTooLarge, match=cause):
        call("q", "send", 1, headers=headers)


def test_headers_at_the_count_limit_arrive(broker):
    headers = {str(index): "" for index in range(MAX_HEADER_COUNT)}
    broker.producer("q").send(1, headers=headers)
    assert broker.consumer("q").receive(timeout=60)[0].headers == headers


@pytest.mark.parametrize("envelope", [True, False])
def test_each_send_under_one_id_has_its_own_send_id(broker, call, proxy, envelope):
    queue, records = mqkit.Queue("q", results=True, envelope=envelope), []
    broker._handle.wrap_adapter(
        lambda a: proxy(a, send=lambda _, batch, timeout: records.extend(batch) or {})
    )
    receipts = [
        call(queue, "send", 1, id="a"),
        call(queue, "send_nowait", 1, id="a"),
        *call(queue, "send_batch", [1, mqkit.Outgoing(1, id="a")]),
    ]
    events = [json.loads(r.body) if envelope else json.loads(r.note)["event"] for r in records]
    send_ids = [event.get("mqkitsendid") for event in events]
    assert send_ids == [receipt._send_id for receipt in receipts]
    assert (len(set(send_ids)), send_ids[2]) == (4, None)


@pytest.mark.parametrize(
    ("dedupe", "options", "expected"),
    [
        (True, {"id": "a"}, "a"),
        (True, {"idempotency_key": "k", "id": "a"}, "k"),
        (True, {"id": None}, None),
        (False, {"id": "a"}, None),
    ],
)
def test_an_explicit_id_is_the_idempotency_key_under_dedupe(dedupe, options, expected):
    encoded = Encoder(mqkit.Queue("q", dedupe=dedupe)).encode_message(1, options, 1_800_000_000)
    assert json.loads(encoded.record.body).get("idempotencykey") == expected


def test_send_batch_leaves_the_rest_of_an_iterator_unread_in_an_outage(broker, call, proxy):
    fail_sends(broker, proxy, mqkit.Unavailable)
    endless = count()
    with pytest.raises(mqkit.BatchError, match="still in the iterator") as raised:
        call("q", "send_batch", endless, timeout=0.05)
    assert len(raised.value.outcomes) == next(endless)


def test_send_batch_gives_each_item_of_a_list_an_outcome_in_an_outage(broker, call, proxy):
    fail_sends(broker, proxy, mqkit.Unavailable)
    with pytest.raises(mqkit.BatchError) as raised:
        call("q", "send_batch", [0] * 10_000, timeout=0.05)
    assert len(raised.value.outcomes) == 10_000


def test_send_batch_sends_from_a_slow_iterator_before_a_request_is_full(broker):
    def generate_payloads():
        while broker.stats("q").ready == 0:
            time.sleep(0.01)
            yield 0

    broker.declare("q")
    assert len(broker.producer("q").send_batch(generate_payloads())) < 1000


def test_the_errors_of_a_batch_do_not_keep_its_payloads(call):
    references = []

    def generate_rows():
        for _ in range(200):
            references.append(weakref.ref(row := Row(object())))
            yield row

    with pytest.raises(mqkit.BatchError) as raised:
        call("q", "send_batch", generate_rows())
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 4
    assert raised.value.outcomes[0].error.__cause__ is not None


def test_the_errors_of_a_batch_do_not_keep_the_adapters_frames(broker, call, proxy):
    fail_sends(broker, proxy, mqkit.QueueFull)
    with pytest.raises(mqkit.BatchError) as raised:
        call("q", "send_batch", [1])
    assert raised.value.outcomes[0].error.__traceback__ is None


def test_store_options_go_to_the_stores_client(url):
    clock = mqkit.adapter.Clock()
    with mqkit.connect(url, store=f"{url}-store", store_options={"clock": clock}) as broker:
        assert broker._store.adapter.clock is clock
        assert broker._handle.adapter.clock is not clock
    with pytest.raises(mqkit.ConfigError, match="store_options"):
        mqkit.connect(url, store_options={"clock": clock})


def test_outbox_ids_differ_between_children_forked_in_c(python):
    process = python("""
        import ctypes, os, mqkit
        from mqkit.outgoing import Encoder

        encoder = Encoder(mqkit.Queue("q"))
        encoder.encode_message(1, {}, 0)
        for _ in range(2):
            if (pid := ctypes.PyDLL(None).fork()) == 0:
                print(encoder.encode_message(1, {}, 0).id, flush=True)
                os._exit(0)
            os.waitpid(pid, 0)
        print(encoder.encode_message(1, {}, 0).id)
    """)
    assert len(set(process.stdout.split())) == 3, process.stderr


def test_a_second_send_under_one_id_gets_its_own_result(broker):
    queue = mqkit.Queue("q", results=True)
    producer = broker.producer(queue)
    with broker.consumer(queue).start(lambda message: message.payload * 2):
        assert producer.send(1, id="a").result(60) == 2
    second = producer.send(50, id="a")
    with pytest.raises(mqkit.ResultTimeout):
        second.result(0)
    broker.consumer(queue).start(lambda message: message.payload * 2)
    assert second.result(60) == 100


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc to count the child's threads")
@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_the_fork_hooks_run_once_in_a_child_however_it_was_forked(python, fork):
    result = python(f"""
        import ctypes, os, threading

        os.register_at_fork(after_in_child=lambda: print("hook", producer.send(1) and "sent"))
        import mqkit

        producer = mqkit.connect("memory://").producer("q")
        producer.send(0)
        parents_threads = set(threading.enumerate()) - {{threading.current_thread()}}
        if (pid := {fork}()) == 0:
            producer.send(2)
            print(any(thread.is_alive() for thread in parents_threads), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
    """)
    assert result.stdout == "hook sent\nFalse\n" and "Traceback" not in result.stderr
