"""Verifying, uploading and deleting blobs."""

import threading
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

import mqkit
from mqkit.admin import Move
from mqkit.outgoing import Encoder

FIXTURES = Path(__file__).parent / "fixtures"
LARGE = b"x" * 300_000


@pytest.fixture
def broker(url, tmp_path):
    with mqkit.connect(url, blobs=tmp_path) as broker:
        yield broker


@pytest.fixture
def list_files(tmp_path):
    return lambda: sorted(path for path in tmp_path.rglob("*") if path.is_file())


@pytest.fixture
def upload_gate(monkeypatch):
    """Blocks each upload until it is set."""
    gate, write = threading.Event(), LocalFileOpener.write
    monkeypatch.setattr(LocalFileOpener, "write", lambda *args: gate.wait(60) and write(*args))
    yield gate
    gate.set()


def receive_payloads(broker, destination, count, **options):
    payloads = []
    with broker.consumer(destination, **options) as consumer:
        for _ in range(count):
            (message,) = consumer.receive(timeout=60)
            payloads.append(message.payload)
            message.ack()
    return payloads


@pytest.mark.parametrize(
    ("content", "cause"),
    [(LARGE[:1000], "1,000 bytes, but 300,000 were sent"), (b"y" + LARGE[1:], "SHA-256")],
    ids=["truncated", "altered"],
)
def test_a_damaged_blob_is_dead_lettered(broker, list_files, wait_until, content, cause):
    broker.producer("q").send(LARGE)
    list_files()[0].write_bytes(content)
    handled = []
    broker.consumer("q").start(handled.append)
    (entry,) = wait_until(broker.dead_letters("q").list)
    assert (entry.reason, entry.message, handled) == ("invalid", None, [])
    assert cause in entry.error


def test_a_stored_blob_with_a_checksum_opens(url, send_raw_record):
    with mqkit.connect(url, blobs=FIXTURES / "blobs") as broker:
        send_raw_record(broker, "files", (FIXTURES / "envelope-v1-blob-checksum.json").read_bytes())
        assert receive_payloads(broker, "files", 1) == [{"rows": [1, 2, 3]}]


def test_an_offloaded_message_keeps_its_due_time(broker, proxy, wait_until):
    def send_at_once(adapter, channel, records, timeout):
        for record in records:
            record.delay = 0
        return adapter.send(channel, records, timeout)

    broker._handle.wrap_adapter(lambda a: proxy(a, send=lambda *args: send_at_once(a, *args)))
    broker.producer("q").send(LARGE, delay=3600)
    handled = []
    broker.consumer("q").start(handled.append)
    wait_until(lambda: handled or broker.stats("q").delayed)
    assert handled == []


def test_a_relative_directory_is_resolved_at_connect(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mqkit.connect(url, blobs="blobs") as broker:
        broker.producer("q").send(LARGE)
        monkeypatch.chdir(tmp_path / "blobs")
        assert receive_payloads(broker, "q", 1) == [LARGE]


def test_failed_writes_leave_no_partial_file(broker, list_files, monkeypatch):
    errors, write = [OSError("disk full")] * 2, LocalFileOpener.write

    def write_partially(file, data):
        if errors:
            write(file, data[:10])
            raise errors.pop()
        return write(file, data)

    monkeypatch.setattr(LocalFileOpener, "write", write_partially)
    broker.producer("q").send(LARGE, timeout=60)
    assert [path.read_bytes() for path in list_files()] == [LARGE]


def test_a_refused_upload_fails_only_its_own_key(broker, monkeypatch):
    def deny_access(*args, **options):
        raise PermissionError("read-only")

    monkeypatch.setattr(LocalFileSystem, "makedirs", deny_access)
    pairs = [(1, "a"), (LARGE, "a"), (3, "a"), (4, "b")]
    with pytest.raises(mqkit.BatchError, match="read-only") as raised:
        producer = broker.producer(mqkit.Queue("q", ordered=True))
        producer.send_batch([mqkit.Outgoing(payload, key=key) for payload, key in pairs])
    assert [o.status for o in raised.value.outcomes] == ["sent", "refused", "refused", "sent"]


def test_an_upload_delays_only_later_messages_of_its_key(broker, upload_gate):
    queue = mqkit.Queue("q", ordered=True, partitions=1)
    producer = broker.producer(queue)
    producer.send_nowait(LARGE, key="a", timeout=60)
    producer.send_nowait("after", key="a", timeout=60)
    producer.send("other key", key="b")
    assert broker.stats(queue).ready == 1
    upload_gate.set()
    producer.flush()
    assert receive_payloads(broker, queue, 3) == ["other key", LARGE, "after"]


def test_close_waits_for_an_upload(broker, upload_gate):
    future = broker.producer("q").send_nowait(LARGE, timeout=60)
    threading.Timer(0.05, upload_gate.set).start()
    broker.close()
    assert future.result(0).id


def test_a_send_that_times_out_during_its_upload_leaves_no_blob(
    broker, upload_gate, list_files, wait_until
):
    future = broker.producer("q").send_nowait(LARGE, timeout=0.5)
    wait_until(list_files)
    assert "blob upload" in str(future.exception())
    assert not future.exception().maybe_sent
    upload_gate.set()
    wait_until(lambda: not list_files())


def test_an_encoded_message_can_be_sent_again_after_its_blob_is_deleted(broker):
    encoded = Encoder(mqkit.Queue("q")).encode_message(LARGE, {}, 1_800_000_000)
    broker.producer("q").send_batch([encoded])
    broker.delete("q")
    broker.producer("q").send_batch([encoded])
    assert receive_payloads(broker, "q", 1) == [LARGE]


def test_delete_removes_the_blobs_of_every_priority_and_no_others(broker, list_files):
    queue = mqkit.Queue("q", priorities=2)
    broker.producer(queue).send_batch([mqkit.Outgoing(LARGE, priority=n) for n in range(2)])
    broker.producer("q2").send(LARGE)
    broker.delete(queue)
    assert [path.parent.name for path in list_files()] == ["q2"]


def test_prune_keeps_recent_blobs_and_those_of_dead_letters(broker, list_files):
    broker.producer("q").send_batch([LARGE, LARGE + b"dead"])
    with broker.consumer("q") as consumer:
        consumer.receive(timeout=60)[0].ack()
        consumer.receive(timeout=60)[0].dead_letter()
    assert broker.prune_blobs("q", older_than=3600) == 0
    assert broker.prune_blobs("q", older_than=0, dry_run=True) == 1
    assert len(list_files()) == 2
    assert broker.prune_blobs("q", older_than=0) == 1
    assert [path.read_bytes() for path in list_files()] == [LARGE + b"dead"]
    assert broker.prune_blobs("q", older_than=0, force=True) == 0


@pytest.mark.parametrize("state", ["waiting", "delayed", "in flight"])
def test_prune_keeps_what_an_unlisted_group_may_need(broker, caplog, state):
    broker.producer(mqkit.Topic("t", groups=["fast", "slow"])).send(LARGE)
    topic = mqkit.Topic("t", groups=["fast"])
    receive_payloads(broker, topic, 1, group="fast")
    with broker.consumer(topic, group="slow") as consumer:
        if state != "waiting":
            (message,) = consumer.receive(timeout=60)
        if state == "delayed":
            message.retry(3600)
            consumer.close()
        assert broker.prune_blobs(topic, older_than=0) == 0
    assert 'kept 1 blobs of topic "t" that may be in use: group "slow" has' in caplog.text


def test_prune_needs_force_where_the_broker_cannot_count(broker, proxy, caplog):
    broker.producer("q").send(LARGE)
    receive_payloads(broker, "q", 1)
    broker._handle.wrap_adapter(lambda a: proxy(a, stats=lambda _: mqkit.Stats(0, None, None, 0)))
    assert broker.prune_blobs("q", older_than=0) == 0
    assert "cannot count" in caplog.text
    assert broker.prune_blobs("q", older_than=0, force=True) == 1


def test_prune_needs_a_blob_store(url):
    with mqkit.connect(url) as broker, pytest.raises(mqkit.ConfigError, match="blobs="):
        broker.prune_blobs("q", older_than=0)


def test_the_blobs_of_moved_messages_outlive_their_source(url, broker, tmp_path, caplog):
    broker.producer("q").send(LARGE)
    with mqkit.connect(f"{url}-target", blobs=tmp_path) as target:
        Move("q", broker, target).run()
        assert broker.prune_blobs("q", older_than=0) == 0
        broker.delete("q")
        assert "q/shared" in caplog.text
        assert receive_payloads(target, "q", 1) == [LARGE]
