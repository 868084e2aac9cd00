import pytest
import redis

from contract_tests.brokers import Proxy, Redis
from mqkit.adapter import Record
from mqkit_redis import RedisAdapter
from tests.adapters import AdapterHarness


class RedisHarness(AdapterHarness):
    adapter_type = RedisAdapter

    def register_deletion(self, inlet):
        """Do nothing: the server is private to the module, and is stopped with all its data."""

    def get_facilities(self, adapter, inlet):
        return adapter.inspect(inlet)

    def send(self, inlet, *bodies, adapter=None, **fields):
        records = [Record(body, **fields) for body in bodies]
        assert (adapter or self.adapter).send(inlet.channel, records, 60) == {}


@pytest.fixture(scope="module")
def server():
    """A private server, because the tests inspect and change server-wide state."""
    with Redis() as server:
        yield server


@pytest.fixture
def harness(server, cleanup):
    return RedisHarness(server.url, cleanup)


@pytest.fixture
def native(server):
    with redis.Redis.from_url(server.url, protocol=2, socket_timeout=60) as client:
        yield client
        client.flushall()


@pytest.fixture
def proxy(server, cleanup):
    return cleanup.enter_context(Proxy(server.port))
