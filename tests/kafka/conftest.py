from secrets import token_hex

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

import mqkit
from contract_tests.brokers import Kafka
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import URL, Record
from mqkit_kafka import KafkaAdapter
from tests.adapters import AdapterHarness, get_or_start_broker


class KafkaHarness(AdapterHarness):
    adapter_type = KafkaAdapter
    lease = 20

    def declare(self, group="", partitions=1, **options):
        return super().declare(group, partitions=partitions, **options)

    def get_facilities(self, adapter, inlet):
        return adapter.inspect(inlet)

    def send(self, inlet, numbers, key=None):
        records = [Record(str(number).encode(), key) for number in numbers]
        assert self.adapter.send(inlet.channel, records, TEST_TIMEOUT) == {}


class NativeClient:
    """Another service, which uses confluent-kafka directly."""

    def __init__(self, properties, cleanup):
        self.properties = {"log_level": 0, **properties}
        self.admin = AdminClient(self.properties)
        self._producer = Producer(self.properties)
        self._cleanup = cleanup

    def create_topic(self, partitions=1, name=None, **config):
        name = name or f"native.{token_hex(5)}"
        self.admin.create_topics([NewTopic(name, partitions, config=config)])[name].result()
        self._cleanup.callback(lambda: self.admin.delete_topics([name])[name].exception())
        wait_until(lambda: self.has_topic(name))
        return name

    def has_topic(self, topic):
        return topic in self.admin.list_topics(timeout=TEST_TIMEOUT).topics

    def produce_record(self, topic, value, **options):
        errors = []
        self._producer.produce(topic, value, callback=lambda e, _: errors.append(e), **options)
        self._producer.flush(TEST_TIMEOUT)
        assert errors == [None]

    def read_records(self, topic, count, partitions=1):
        consumer = Consumer({**self.properties, "group.id": "native", "enable.auto.commit": False})
        self._cleanup.callback(consumer.close)
        consumer.assign([TopicPartition(topic, number, 0) for number in range(partitions)])
        messages = [consumer.poll(TEST_TIMEOUT) for _ in range(count)]
        assert [message.error() for message in messages] == [None] * count
        return messages

    def get_committed_offset(self, group, topic):
        query = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0)])
        return self.admin.list_consumer_group_offsets([query])[group].result().topic_partitions[0]


@pytest.fixture(scope="module")
def url():
    with get_or_start_broker("kafka://", Kafka) as url:
        yield url


@pytest.fixture
def namespace():
    return f"test-{token_hex(5)}"


@pytest.fixture
def broker(url, namespace, cleanup):
    return cleanup.enter_context(mqkit.connect(url, namespace=namespace))


@pytest.fixture
def harness(url, cleanup):
    return KafkaHarness(url, cleanup)


@pytest.fixture
def native_properties(url):
    return {"bootstrap.servers": str(URL.parse(url)).removeprefix("kafka://")}


@pytest.fixture
def native(native_properties, cleanup):
    return NativeClient(native_properties, cleanup)
