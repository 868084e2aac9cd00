import warnings
from secrets import token_hex

import pika
import pytest

from contract_tests.brokers import Proxy, RabbitMQ
from contract_tests.waiting import wait_until
from mqkit.adapter import URL
from mqkit_rabbitmq import RabbitMQAdapter
from tests.adapters import AdapterHarness, get_or_start_broker


class RabbitMQHarness(AdapterHarness):
    adapter_type = RabbitMQAdapter
    lease = 60


class NativeClient:
    """Another service, which uses pika directly."""

    def __init__(self, url, cleanup):
        self._cleanup = cleanup
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(pika.URLParameters(url))
        self.channel = cleanup.enter_context(connection).channel()
        self.channel.confirm_delivery()

    def create_queue(self, kind="quorum", **arguments):
        name = f"native.{token_hex(5)}"
        self.channel.queue_declare(name, durable=True, arguments={"x-queue-type": kind} | arguments)
        self._cleanup.callback(self.channel.queue_delete, name)
        return name

    def create_exchange(self, kind):
        name = f"native.{token_hex(5)}"
        self.channel.exchange_declare(name, kind, durable=True)
        self._cleanup.callback(self.channel.exchange_delete, name)
        return name

    def publish_message(self, key, body, exchange="", **properties):
        self.channel.basic_publish(exchange, key, body, pika.BasicProperties(**properties))

    def get_message(self, queue):
        def try_get():
            result = self.channel.basic_get(queue, auto_ack=True)
            return result[0] and result

        return wait_until(try_get, f"nothing reached {queue}")

    def get_depth(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.message_count


@pytest.fixture(scope="module")
def url():
    with get_or_start_broker("amqp://", RabbitMQ) as url:
        yield url


@pytest.fixture
def harness(url, cleanup):
    return RabbitMQHarness(url, cleanup)


@pytest.fixture
def native(url, cleanup):
    return NativeClient(url, cleanup)


@pytest.fixture
def proxy(url, cleanup):
    return cleanup.enter_context(Proxy(URL.parse(url).hosts[0][1]))
