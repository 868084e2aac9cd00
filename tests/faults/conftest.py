import os
from secrets import token_hex

import pytest

from contract_tests.broker_harness import BrokerHarness
from contract_tests.brokers import LOOPBACK_GUARDS
from contract_tests.brokers.processes import SERVERS

_SCHEMES = {"rabbitmq": "amqp", "postgres": "postgresql"}


@pytest.fixture(autouse=True)
def set_loopback_guards(monkeypatch):
    for name, value in LOOPBACK_GUARDS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def get_server_url(cleanup, tmp_path):
    """A function that returns the URL of the shared server `name`, or starts a private one."""

    def get_server_url(name):
        if name == "memory":
            return f"memory://{token_hex(5)}"
        if name == "sqlite":
            return f"sqlite:///{tmp_path}/broker.db"
        shared_urls = [
            os.environ.get(name, "") for name in ("MQKIT_TEST_URLS", "MQKIT_TEST_POSTGRES")
        ]
        for url in " ".join(shared_urls).split():
            if url.startswith(f"{_SCHEMES.get(name, name)}://") and "127.0.0.1" in url:
                return url
        return cleanup.enter_context(SERVERS[name]()).url

    return get_server_url


@pytest.fixture
def create_harness(cleanup):
    def create_harness(url, namespace=None):
        store_url = f"memory://{token_hex(5)}"
        harness = BrokerHarness(
            url, namespace or f"faults-{token_hex(5)}", store_url, properties=[]
        )
        cleanup.callback(harness.close)
        return harness

    return create_harness
