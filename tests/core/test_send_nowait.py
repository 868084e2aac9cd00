import sys
import threading

import pytest

import mqkit

bounded_queue = mqkit.Queue("q", max_depth=1)


@pytest.fixture
def gate(broker, proxy):
    """Blocks the broker's sends until it is set."""
    gate = threading.Event()
    broker._handle.wrap_adapter(
        lambda a: proxy(a, send=lambda *args: gate.wait(60) and a.send(*args))
    )
    return gate


@pytest.mark.parametrize("closing", ["producer", "broker"])
def test_close_raises_an_unobserved_failure_once(broker, wait_until, closing):
    producer = broker.producer(bounded_queue)
    producer.send(0)
    wait_until(producer.send_nowait(1).done)
    close = producer.close if closing == "producer" else broker.close
    with pytest.raises(mqkit.QueueFull):
        close()
    close()


def test_close_does_not_repeat_a_failure_that_a_future_has_reported(broker):
    with broker.producer(bounded_queue) as producer:
        producer.send(0)
        assert isinstance(producer.send_nowait(1).exception(60), mqkit.QueueFull)


def test_close_does_not_repeat_a_refusal_that_send_nowait_raised(broker):
    with broker.producer("q") as producer:
        broker.close()
        with pytest.raises(mqkit.Closed):
            producer.send_nowait(1)


def test_a_futures_callback_can_send(broker, gate, wait_until):
    producer, receipts = broker.producer("q"), []
    producer.send_nowait(1, timeout=60).add_done_callback(
        lambda _: receipts.append(producer.send(2, timeout=30))
    )
    gate.set()
    wait_until(lambda: receipts)
    assert broker.stats("q").ready == 2


def test_a_callback_that_exits_does_not_block_the_other_sends(broker, gate):
    producer = broker.producer("q")
    producer.send_nowait(1, timeout=60).add_done_callback(lambda _: sys.exit(1))
    later = producer.send_nowait(2, timeout=60)
    gate.set()
    producer.flush(60)
    assert later.done()


def test_a_multiprocessing_child_waits_for_its_buffer(python, tmp_path):
    script = """
        import multiprocessing, sys, time, mqkit

        def run_child():
            broker = mqkit.connect(sys.argv[1])
            broker.declare("q")
            send = broker._handle.adapter.send
            broker._handle.adapter.send = lambda *args: time.sleep(0.2) or send(*args)
            for n in range(100):
                broker.producer("q").send_nowait(n, timeout=60)

        multiprocessing.get_context("fork").Process(target=run_child).start()
    """
    process = python(script, url := f"sqlite:///{tmp_path}/q.db")
    with mqkit.connect(url) as broker:
        assert broker.stats("q").ready == 100, process.stderr


def test_a_daemon_thread_that_keeps_sending_does_not_keep_the_process_alive(python):
    process = python("""
        import contextlib, threading, time, mqkit

        def send_forever():
            with contextlib.suppress(mqkit.Closed):
                while True:
                    producer.send_nowait(1)
                    time.sleep(0.001)

        producer = mqkit.connect("memory://").producer("q")
        threading.Thread(target=send_forever, daemon=True).start()
        producer.send_nowait(0).result()
    """)
    assert (process.returncode, process.stderr) == (0, "")


def test_exit_waits_for_a_slow_send_that_later_ones_have_overtaken(python):
    process = python("""
        import multiprocessing, threading, time, mqkit
        from mqkit_memory import MemoryAdapter

        def send(self, channel, records, timeout):
            if b"slow" in records[0].body:
                time.sleep(1)
                print("stored", flush=True)
            return {}

        def send_forever(producer):
            while True:
                producer.send_nowait(1)
                time.sleep(0.001)

        def run_child():
            producer = mqkit.connect("memory://").producer("q")
            producer.send_nowait("slow", timeout=60)
            threading.Thread(target=send_forever, args=[producer], daemon=True).start()
            producer.send_batch([1, 2])

        limits = mqkit.Limits(max_bytes=10**6, batch_count=1, parallel_sends=4)
        MemoryAdapter.send, MemoryAdapter.limits = send, lambda *_: limits
        multiprocessing.get_context("fork").Process(target=run_child).start()
    """)
    assert process.stdout == "stored\n"


def test_a_send_that_is_retried_uploads_its_blob_once(url, proxy, tmp_path):
    errors = [mqkit.Unavailable("down")] * 2

    def wrap_adapter(adapter):
        def send(*args):
            if errors:
                raise errors.pop()
            return adapter.send(*args)

        return proxy(adapter, send=send)

    with mqkit.connect(url, blobs=str(tmp_path)) as broker:
        broker._handle.wrap_adapter(wrap_adapter)
        broker.producer("q").send(bytes(300_000), timeout=60)
    assert not errors
    assert len(list((tmp_path / "q").iterdir())) == 1
