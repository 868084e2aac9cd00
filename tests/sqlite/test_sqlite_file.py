import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import (
    URL,
    Channel,
    Claim,
    Facilities,
    Inlet,
    Place,
    Record,
    Stats,
    SubscriptionLost,
    Terms,
)
from mqkit_sqlite import SQLiteAdapter

JOBS = Inlet(Channel("jobs"))
ORDERED_INLET = Inlet(Channel("ledger", ordered=True, partitions=2))
FORMAT_1 = Path(__file__).with_name("format_1.sql")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a file?.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}".replace("?", "%3F")


@pytest.fixture
def adapter(url):
    with closing(SQLiteAdapter(URL.parse(url), TEST_TIMEOUT, {})) as adapter:
        yield adapter


@pytest.fixture
def native(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


def subscribe(adapter, inlet, lease=600, recall=None):
    adapter.declare(inlet.channel, [inlet])
    return adapter.subscribe(inlet, Terms(lease, 600, Facilities(), recall))


def start_python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", code, *arguments])


@pytest.mark.parametrize(
    "invalid",
    [
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite://queue.db",
        "sqlite:///q.db?synchronous=off",
        "sqlite:///q.db?colour=red",
    ],
)
def test_a_url_that_cannot_be_durable_is_refused(invalid):
    with pytest.raises(mqkit.ConfigError):
        mqkit.connect(invalid)


def test_a_relative_path_is_fixed_at_connect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mqkit.connect("sqlite:///queue.db") as broker:
        monkeypatch.chdir(tmp_path.parent)
        broker.declare("jobs")
    assert [file.name for file in tmp_path.iterdir()] == ["queue.db"]


def test_a_missing_directory_or_another_kind_of_file_is_a_config_error(tmp_path):
    (text_file := tmp_path / "notes.txt").write_text("not a database\n" * 100)
    for invalid in (tmp_path / "absent" / "queue.db", text_file):
        with (
            mqkit.connect(f"sqlite:///{invalid}") as broker,
            pytest.raises(mqkit.ConfigError, match=invalid.name),
        ):
            broker.producer("jobs").send(1)
    assert text_file.read_text() == "not a database\n" * 100


def test_create_false_creates_no_file(url, path):
    with mqkit.connect(url, create=False) as broker, pytest.raises(mqkit.NotFound):
        broker.producer("jobs").send(1)
    assert not path.exists()


def test_the_file_can_hold_the_users_tables_too(url, native):
    native.executescript(
        "PRAGMA encoding = 'UTF-16le'; PRAGMA user_version = 7;"
        "CREATE TABLE messages (text); INSERT INTO messages VALUES ('mine')"
    )
    with mqkit.connect(url) as broker:
        broker.producer("jobs").send("é", key="ü")
        [message] = broker.consumer("jobs").receive(timeout=TEST_TIMEOUT)
        message.ack()
    assert (message.payload, message.key) == ("é", "ü")
    assert native.execute("SELECT * FROM messages, pragma_user_version").fetchall() == [("mine", 7)]


def test_a_locked_file_fails_a_send_as_not_sent_and_can_still_be_read(url, native):
    with mqkit.connect(url) as broker:
        producer = broker.producer("jobs")
        producer.send(1)
        native.execute("BEGIN IMMEDIATE")
        with pytest.raises(mqkit.Unavailable, match="locked") as caught:
            broker._handle.adapter.send(JOBS.channel, [Record(b"")], 0.05)
        assert not caught.value.maybe_sent
        assert broker.stats("jobs").ready == 1
        native.execute("ROLLBACK")
        producer.send(2)


def test_a_send_to_a_deleted_file_is_not_confirmed(adapter, path):
    adapter.declare(JOBS.channel, [JOBS])
    path.unlink()
    with pytest.raises(mqkit.NotFound):
        adapter.send(JOBS.channel, [Record(b"")], TEST_TIMEOUT)


def test_records_of_every_size_come_back_unchanged_and_in_order(adapter):
    subscription = subscribe(adapter, JOBS)
    bodies = [b"", b"large", b"\0\xff", b"\0" * 8191, b"\xff" * 8192, *[b"x"] * 700]
    fields = ('k\0"é', "text/plain", "note", {"h": "'],"})
    adapter.send(JOBS.channel, [Record(body, *fields) for body in bodies], TEST_TIMEOUT)
    found = subscription.receive(1000, 0)
    assert [d.body for d in found] == bodies
    assert all((d.key, d.content_type, d.note, d.headers) == fields for d in found)


def test_an_expired_member_cannot_settle_another_members_delivery(adapter, native):
    stale, successor = subscribe(adapter, JOBS), subscribe(adapter, JOBS)
    adapter.send(JOBS.channel, [Record(b"1")], TEST_TIMEOUT)
    in_flight = stale.receive(1, 0)
    native.execute(
        "UPDATE mqkit_members SET expires = 0 WHERE id IN (SELECT holder FROM mqkit_messages)"
    )
    assert adapter.stats(JOBS) == Stats(1, 0, 0, 0)
    assert [d.redeliveries for d in successor.receive(1, 0)] == [1]
    for settle in (stale.ack, stale.release, stale.extend):
        with pytest.raises(SubscriptionLost):
            settle(in_flight)
    assert adapter.stats(JOBS) == Stats(0, 1, 0, 0)


def test_a_partition_moves_only_when_its_messages_are_released(adapter):
    recalled = []
    first = subscribe(adapter, ORDERED_INLET, recall=recalled.extend)
    records = [Record(key.encode(), key) for key in "adad"]  # a and d differ in partition.
    adapter.send(ORDERED_INLET.channel, records, TEST_TIMEOUT)
    assert len(first.receive(2, 0)) == 2
    second = subscribe(adapter, ORDERED_INLET)
    first.idle()
    assert second.receive(9, 0) == []
    [recalled_delivery] = recalled
    first.release(recalled)
    assert [(d.key, d.redeliveries) for d in second.receive(9, 0)] == [
        (recalled_delivery.key, 0)
    ] * 2


def test_several_processes_can_create_the_file_concurrently(url):
    code = "import mqkit, sys; mqkit.connect(sys.argv[1]).producer('jobs').send_batch(range(50))"
    senders = [start_python(code, f"{url}?timeout=90") for _ in range(3)]
    assert [sender.wait(TEST_TIMEOUT) for sender in senders] == [0, 0, 0]
    with mqkit.connect(url) as broker:
        assert broker.stats("jobs").ready == 150


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_forked_child_keeps_its_sends_when_its_parent_closes_the_file(url, fork):
    code = f"""if True:
        import ctypes, mqkit, os, sys
        broker = mqkit.connect(sys.argv[1])
        producer = broker.producer("jobs")
        producer.send("parent")
        (child_sent, tell_parent), (parent_closed, tell_child) = os.pipe(), os.pipe()
        if {fork}() == 0:
            producer.send("before")
            os.write(tell_parent, b".")
            os.read(parent_closed, 1)
            producer.send("after")
            os._exit(0)
        os.read(child_sent, 1)
        broker.close()
        os.write(tell_child, b".")
        sys.exit(os.wait()[1])
    """
    assert start_python(code, url).wait(TEST_TIMEOUT) == 0
    with mqkit.connect(url) as broker:
        assert broker.stats("jobs").ready == 3


def test_a_killed_sender_leaves_whole_batches_and_no_corruption(url, adapter, native):
    adapter.declare(JOBS.channel, [JOBS])
    code = """if True:
        import mqkit, sys
        producer = mqkit.connect(sys.argv[1]).producer("jobs")
        while True:
            producer.send_batch(range(300))
    """
    with start_python(code, url) as sender:
        try:
            wait_until(lambda: adapter.stats(JOBS).ready > 1000)
        finally:
            sender.kill()
    assert adapter.stats(JOBS).ready % 300 == 0
    assert native.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_file_in_format_1_is_read(adapter, native):
    native.executescript(FORMAT_1.read_text())
    [ready] = subscribe(adapter, JOBS).receive(9, 0)
    assert (ready.body, ready.key, ready.headers, ready.redeliveries) == (b"1", "k", {"h": "v"}, 1)
    assert [d.body for d in adapter.browse(JOBS, Place.RETRY).read(9)] == [b"2"]
    assert [(d.body, d.note) for d in adapter.browse(JOBS, Place.DEAD).read(9)] == [(b"3", "why")]
    assert [d.body for d in adapter.browse(JOBS, Place.TRIALS).read(9)] == [b"4"]
    assert [d.body for d in subscribe(adapter, ORDERED_INLET).receive(9, 0)] == [b"5"]
    assert adapter.store().claim("jobs", ["é"], "me", 1) == [Claim.DONE]
    assert adapter.store().get_result("jobs", "é") == b"6"


def test_new_files_have_the_tables_of_format_1(adapter, native):
    adapter.declare(JOBS.channel, [JOBS])
    tables = "SELECT sql FROM sqlite_master ORDER BY name"
    with closing(sqlite3.connect(":memory:")) as fixture:
        fixture.executescript(FORMAT_1.read_text())
        assert native.execute(tables).fetchall() == fixture.execute(tables).fetchall()


def test_a_file_in_a_newer_format_is_refused(adapter, native):
    native.executescript(f"{FORMAT_1.read_text()} UPDATE mqkit_schema SET version = 2")
    with pytest.raises(mqkit.ConfigError, match="format 2"):
        adapter.declare(JOBS.channel, [JOBS])


def test_surrogate_escapes_in_keys_and_headers_come_back_unchanged(adapter):
    subscription = subscribe(adapter, JOBS)
    records = [Record(b"1", "\udcfe", headers={"raw": "\udcff"}), Record(b"2", "é")]
    adapter.send(JOBS.channel, records, TEST_TIMEOUT)
    found = subscription.receive(9, 0)
    assert [Record(d.body, d.key, headers=d.headers) for d in found] == records


def test_flags_keep_format_1_and_go_when_an_older_release_deletes_the_channel(adapter, native):
    native.executescript(FORMAT_1.read_text())
    adapter.set_flag(JOBS.channel, "dedupe", True)
    assert native.execute("SELECT * FROM mqkit_flags, mqkit_schema").fetchall() == [
        ("jobs", "dedupe", 1)
    ]
    native.execute("DELETE FROM mqkit_channels WHERE name = 'jobs'")
    assert not adapter.has_flag(JOBS.channel, "dedupe")
