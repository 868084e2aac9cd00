from secrets import token_hex

import boto3
import pytest

from contract_tests.brokers import SQS
from contract_tests.waiting import wait_until
from mqkit.adapter import URL
from mqkit_sqs import SQSAdapter
from tests.adapters import AdapterHarness, get_or_start_broker
from tests.sqs.emulator_proxy import EmulatorProxy


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.sqs.request_limits")


class SQSHarness(AdapterHarness):
    adapter_type = SQSAdapter
    prefetch = 1000


class NativeClient:
    """Another service, which uses boto3 directly."""

    def __init__(self, endpoint):
        session = boto3.Session(region_name="us-east-1")
        self.sqs = session.client("sqs", endpoint_url=endpoint)
        self.sns = session.client("sns", endpoint_url=endpoint)
        self.created = []

    def create_queue(self, suffix="", **attributes):
        name = f"native-{token_hex(5)}{suffix}"
        self.created.append(
            self.sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]
        )
        return self.created[-1]

    def get_attributes(self, queue):
        url = queue if "://" in queue else self.sqs.get_queue_url(QueueName=queue)["QueueUrl"]
        return self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]

    def send(self, queue, body, headers=()):
        attributes = {k: {"DataType": "String", "StringValue": v} for k, v in dict(headers).items()}
        self.sqs.send_message(QueueUrl=queue, MessageBody=body, MessageAttributes=attributes)

    def receive_message(self, queue):
        request = {
            "QueueUrl": queue,
            "MessageAttributeNames": ["All"],
            "MessageSystemAttributeNames": ["All"],
            "WaitTimeSeconds": 1,
        }
        return wait_until(lambda: self.sqs.receive_message(**request).get("Messages"))[0]


@pytest.fixture(scope="module")
def url():
    with get_or_start_broker("sqs://.*endpoint_url=http:", SQS) as url:
        yield url


@pytest.fixture(scope="module")
def endpoint(url):
    return URL.parse(url).query["endpoint_url"]


@pytest.fixture(scope="module")
def native(endpoint):
    native = NativeClient(endpoint)
    yield native
    for queue in native.created:
        native.sqs.delete_queue(QueueUrl=queue)


@pytest.fixture
def harness(url, cleanup):
    return SQSHarness(url, cleanup)


@pytest.fixture
def proxy(endpoint, cleanup):
    return cleanup.enter_context(EmulatorProxy(endpoint.removeprefix("http://")))
