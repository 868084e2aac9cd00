"""Later releases read stored rows, so these bytes may change only with the format version."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import MetaData

import mqkit
from mqkit.sql import Inbox, Outbox, add_tables, create_tables
from mqkit.testing import message

ORDERS = mqkit.Topic("orders", groups=["billing"], ordered=True, partitions=2)
ROW_V1 = {
    "version": 1,
    "destination": "orders",
    "options": '{"groups":[{"name":"billing"}],"ordered":true,"partitions":2}',
    "fields": '{"id":"m1","key":"A1","content_type":"application/cloudevents+json"}',
    "body": (
        b'{"specversion":"1.0","id":"m1","source":"/mqkit/orders","type":"mqkit.json","tim'
        b'e":"2023-11-14T22:13:20Z","mqkitversion":1,"datacontenttype":"application/json",'
        b'"data":{"cents":5},"partitionkey":"A1"}'
    ),
}


def insert_row(harness, **changes):
    values = ", ".join(f":{name}" for name in ROW_V1)
    harness.execute_sql(
        f"INSERT INTO mqkit_outbox ({', '.join(ROW_V1)}) VALUES ({values})", **ROW_V1 | changes
    )


def drop_tables(harness):
    for table in ("mqkit_outbox", "mqkit_inbox_v1", "effects"):
        harness.execute_sql(f"DROP TABLE {table}")


def test_the_outbox_writes_version_1(harness, monkeypatch):
    with harness.engine.begin() as connection, monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 1_700_000_000.0)
        Outbox().add(connection, ORDERS, {"cents": 5}, id="m1", key="A1")
    assert harness.execute_sql(f"SELECT {', '.join(ROW_V1)} FROM mqkit_outbox") == [
        tuple(ROW_V1.values())
    ]


def test_the_relay_reads_version_1_and_waits_at_a_newer_one(harness):
    for version in (1, 2, 1):
        insert_row(harness, version=version)
    with pytest.raises(mqkit.ConfigError, match="format 2; upgrade"):
        harness.create_relay().drain()
    [m] = harness.receive_all(ORDERS, "billing")
    assert (m.id, m.key, m.payload, m.body) == ("m1", "A1", {"cents": 5}, ROW_V1["body"])
    assert harness.unsent.stats().waiting == 2


@pytest.mark.parametrize(
    "options",
    ['{"dead_letter":"","address":""}', '{"groups":[{"name":"g","address":"","dead_letter":""}]}'],
)
def test_the_relay_reads_an_empty_native_name_as_none(sqlite, options):
    insert_row(sqlite, options=options)
    assert sqlite.create_relay().drain() == 1


def test_the_inbox_writes_version_1(harness):
    handle = Inbox(harness.engine).handler(lambda m, session: None)
    for key in ("order-1", "é\0", "x" * 257):
        handle(message(1, idempotency_key=key))
    assert set(harness.execute_sql("SELECT scope, key FROM mqkit_inbox_v1")) == {
        ("test", "order-1"),
        ("test", r"\xe9\x00"),
        ("test", r"\#15eb95a462ee20bd91a415ae2d4aed341288186ddaa2b37908f7d592f0c3f85f"),
    }


def test_concurrent_calls_create_the_tables(harness):
    drop_tables(harness)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create_tables, [harness.engine] * 4))
    assert harness.unsent.stats().waiting == 0


def test_alembic_migrates_the_tables_from_your_metadata(harness):
    drop_tables(harness)
    metadata = MetaData(naming_convention={"pk": "pk_%(table_name)s"})
    for _ in range(2):
        add_tables(metadata, store=harness.is_postgres)
    with harness.engine.begin() as connection:
        context = MigrationContext.configure(connection)
        code = render_python_code(produce_migrations(context, metadata).upgrade_ops)
        exec(f"import sqlalchemy as sa\nif True:\n    {code}", {"op": Operations(context)})
        assert compare_metadata(context, metadata) == []
    insert_row(harness)
    assert harness.create_relay().drain() == 1
