import os
from contextlib import ExitStack
from secrets import token_hex

import pytest
from sqlalchemy import create_engine, event, make_url, text

import mqkit
from contract_tests.brokers import Postgres
from mqkit.sql import Relay, Unsent, create_tables


class SqlHarness:
    """A database with mqkit's tables and an application table, and a memory broker."""

    def __init__(self, url, cleanup):
        self.url = url
        self.cleanup = cleanup
        self.engine = self.create_engine()
        self.is_postgres = url.startswith("postgresql")
        self.broker = cleanup.enter_context(mqkit.connect(f"memory://{token_hex(5)}"))
        self.unsent = Unsent(self.engine)
        create_tables(self.engine)
        self.execute_sql("CREATE TABLE effects (name TEXT)")

    def create_engine(self, **options):
        url = self.url.replace("postgresql:", "postgresql+psycopg:")
        connect_args = {"timeout": 90} if url.startswith("sqlite") else {}
        engine = create_engine(url, connect_args=connect_args, **options)
        if connect_args:
            event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA synchronous = OFF"))
        self.cleanup.callback(engine.dispose)
        return engine

    def execute_sql(self, statement, **values):
        with self.engine.begin() as connection:
            result = connection.execute(text(statement), values)
            return result.all() if result.returns_rows else None

    @property
    def effects(self):
        return sorted(name for (name,) in self.execute_sql("SELECT name FROM effects"))

    def create_relay(self, **options):
        relay = Relay(self.broker, self.engine, **options)
        self.cleanup.callback(relay.stop)
        return relay

    def receive_all(self, destination, group=None):
        """Receive and ack every ready message."""
        self.broker.declare(destination)
        count, messages = self.broker.stats(destination, group).ready, []
        with self.broker.consumer(destination, group=group) as consumer:
            while len(messages) < count:
                batch = consumer.receive(count, timeout=90)
                assert batch
                for message in batch:
                    message.ack()
                messages += batch
        return messages


@pytest.fixture(scope="session")
def postgres_server():
    with ExitStack() as cleanup:
        url = os.environ.get("MQKIT_TEST_POSTGRES") or cleanup.enter_context(Postgres()).url
        admin = create_engine(
            make_url(url).set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT"
        )
        cleanup.callback(admin.dispose)
        connection, name = cleanup.enter_context(admin.connect()), f"test_{token_hex(5)}"
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        connection.exec_driver_sql(f"ALTER DATABASE {name} SET synchronous_commit = off")
        yield make_url(url).set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def postgres(postgres_server):
    with ExitStack() as cleanup:
        harness = SqlHarness(postgres_server, cleanup)
        yield harness
    harness.execute_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    harness.engine.dispose()


@pytest.fixture
def sqlite(tmp_path):
    with ExitStack() as cleanup:
        yield SqlHarness(f"sqlite:///{tmp_path}/app.db", cleanup)


@pytest.fixture(params=["postgres", "sqlite"])
def harness(request):
    return request.getfixturevalue(request.param)
