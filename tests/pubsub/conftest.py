from contextlib import closing
from secrets import token_hex

import grpc
import pytest
from google.pubsub_v1 import PublisherClient, SubscriberClient
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from contract_tests.brokers import Certificates, PubSub
from contract_tests.waiting import wait_until
from mqkit.adapter import URL
from mqkit_pubsub import PubSubAdapter
from tests.adapters import AdapterHarness, get_or_start_broker
from tests.pubsub.emulator_proxy import EmulatorProxy


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.pubsub.request_limits")


class PubSubHarness(AdapterHarness):
    adapter_type = PubSubAdapter
    prefetch = 1000

    def connect_through(self, proxy, query="&project_number=42"):
        return self.create_adapter(proxy.url + query, **proxy.client_options)


class NativeClient:
    """Another service, which uses Google's client directly."""

    def __init__(self, emulator, cleanup):
        channel = cleanup.enter_context(grpc.insecure_channel(emulator))
        self.publisher = PublisherClient(transport=PublisherGrpcTransport(channel=channel))
        self.subscriber = SubscriberClient(transport=SubscriberGrpcTransport(channel=channel))
        self._cleanup = cleanup

    def create_topic(self, **settings):
        name = f"projects/mqkit-test/topics/native.{token_hex(5)}"
        self.publisher.create_topic({"name": name, **settings})
        self._cleanup.callback(self.publisher.delete_topic, topic=name)
        return name

    def create_subscription(self, topic=None, **settings):
        name = f"projects/mqkit-test/subscriptions/native.{token_hex(5)}"
        request = {"name": name, "topic": topic or self.create_topic(), **settings}
        created = self.subscriber.create_subscription(request)
        self._cleanup.callback(self.subscriber.delete_subscription, subscription=name)
        return created

    def publish_message(self, topic, data, attributes=None):
        self.publisher.publish(topic=topic, messages=[{"data": data, "attributes": attributes}])

    def receive_message(self, subscription):
        request = {"subscription": subscription, "max_messages": 1}
        return wait_until(lambda: self.subscriber.pull(request, timeout=60).received_messages)[
            0
        ].message


@pytest.fixture(scope="module")
def url():
    with get_or_start_broker(r"pubsub://mqkit-test\?emulator=", PubSub) as url:
        yield url


@pytest.fixture(scope="module")
def emulator(url):
    return URL.parse(url).query["emulator"]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def native(emulator, cleanup):
    return NativeClient(emulator, cleanup)


@pytest.fixture
def harness(url, cleanup):
    return PubSubHarness(url, cleanup)


@pytest.fixture
def proxy(emulator, certificates, cleanup):
    return cleanup.enter_context(closing(EmulatorProxy(emulator, certificates)))
