"""Creates a run's queue, counts its unacked messages at the broker, and deletes it."""

import time
from contextlib import closing
from typing import Any

lazy import boto3
lazy import pika
lazy from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
lazy from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec
lazy from redis import Redis

from benchmarks.run_config import STALL_TIMEOUT, RunConfig
from benchmarks.runners import Runner
lazy from benchmarks.pubsub import PubSubStub


class Inspector:
    """The no-op base class serves in-process brokers, where only handler calls are checked."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    def create_queue(self) -> None:
        pass

    def count_unacked(self) -> int:
        """Count the stored messages that are not acked. Called only while no consumer runs."""
        return 0

    def delete_queue(self) -> None:
        pass


class RedisInspector(Inspector):
    def create_queue(self) -> None:
        self.redis: Any = Redis.from_url(self.config.url, protocol=2)

    def count_unacked(self) -> int:
        redis, name = self.redis, self.config.name
        if redis.type(name) == b"stream":
            groups = redis.xinfo_groups(name)
            return groups[0]["lag"] + groups[0]["pending"] if groups else redis.xlen(name)
        kombu_count = redis.llen(name) + redis.hlen(f"{name}.unacked")
        dramatiq_count = redis.hlen(f"{name}:{name}.msgs")
        return kombu_count + dramatiq_count

    def delete_queue(self) -> None:
        with self.redis:
            for key in self.redis.scan_iter(f"*{self.config.name}*", count=10_000):
                self.redis.delete(key)


class RabbitMQInspector(Inspector):
    """RabbitMQ requeues a closed connection's unacked messages, so they count as ready."""

    def create_queue(self) -> None:
        name, parameters = self.config.name, pika.URLParameters(self.config.url)
        parameters.heartbeat = 0
        self.channel = pika.BlockingConnection(parameters).channel()
        self.channel.queue_declare(name, durable=True, arguments={"x-queue-type": "quorum"})
        self.channel.exchange_declare(name, durable=True)
        self.channel.queue_bind(name, name)

    def count_unacked(self) -> int:
        queue = self.channel.queue_declare(self.config.name, passive=True).method
        return queue.message_count + queue.consumer_count  # A consumer may still hold messages.

    def delete_queue(self) -> None:
        with self.channel.connection:
            for suffix in ("", ".DQ", ".XQ"):
                self.channel.queue_delete(self.config.name + suffix)
            self.channel.exchange_delete(self.config.name)


class KafkaInspector(Inspector):
    PARTITION_COUNT = 8
    """Equal to mqkit's default."""

    def create_queue(self) -> None:
        name = self.config.name
        self.admin = AdminClient({"bootstrap.servers": self.config.address, "log_level": 0})
        self.admin.create_topics([NewTopic(name, self.PARTITION_COUNT)])[name].result()
        deadline = time.monotonic() + STALL_TIMEOUT
        while any(f.exception() for f in self._list_end_offsets()) and time.monotonic() < deadline:
            time.sleep(0.05)  # A partition has no leader yet.

    def count_unacked(self) -> int:
        name = self.config.name
        group = self.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(name)])[name]
        partitions = group.result(STALL_TIMEOUT).topic_partitions
        committed_count = sum(max(0, partition.offset) for partition in partitions)
        stored_count = sum(f.result(STALL_TIMEOUT).offset for f in self._list_end_offsets())
        return stored_count - committed_count

    def delete_queue(self) -> None:
        name = self.config.name
        self.admin.delete_consumer_groups([name])[name].exception()  # A send run has no group.
        self.admin.delete_topics([name])[name].result()

    def _list_end_offsets(self) -> list[Any]:
        """Return a future for the end offset of each partition."""
        partitions = [TopicPartition(self.config.name, i) for i in range(self.PARTITION_COUNT)]
        return [*self.admin.list_offsets(dict.fromkeys(partitions, OffsetSpec.latest())).values()]


class SQSInspector(Inspector):
    def create_queue(self) -> None:
        config = self.config
        self.sqs = boto3.client("sqs", config.region, endpoint_url=f"http://{config.address}")
        self.url = self.sqs.create_queue(QueueName=config.name)["QueueUrl"]

    def count_unacked(self) -> int:
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        response = self.sqs.get_queue_attributes(QueueUrl=self.url, AttributeNames=names)
        return sum(int(response["Attributes"][name]) for name in names)

    def delete_queue(self) -> None:
        self.sqs.delete_queue(QueueUrl=self.url)


class PubSubInspector(Inspector):
    """Pub/Sub has no API for a count, so `count_unacked` consumes the messages."""

    consumed_count = 0

    def create_queue(self) -> None:
        with closing(PubSubStub(self.config)) as pubsub:
            pubsub.create_resources()

    def count_unacked(self) -> int:
        with closing(PubSubStub(self.config)) as pubsub:
            pubsub.expire_leases()
            while messages := pubsub.pull_messages():
                pubsub.ack_messages(messages)
                self.consumed_count += len(messages)
        return self.consumed_count

    def delete_queue(self) -> None:
        with closing(PubSubStub(self.config)) as pubsub:
            pubsub.delete_resources()


class MqkitInspector(Inspector):
    """mqkit declares its own resources, and its `stats` reads the counts from the broker."""

    def __init__(self, config: RunConfig, runner: Runner) -> None:
        super().__init__(config)
        self._runner = runner
        self._pubsub = PubSubInspector(config)

    def create_queue(self) -> None:
        self._runner.run_step("create_queue", self.config)

    def count_unacked(self) -> int:
        if self.config.broker == "pubsub":
            return self._pubsub.count_unacked()
        return self._runner.run_step("count_unacked", self.config)

    def delete_queue(self) -> None:
        self._runner.run_step("delete_queue", self.config)


def create_inspector(config: RunConfig, runner: Runner) -> Inspector:
    if runner.library.is_mqkit:
        return MqkitInspector(config, runner)
    inspector_types = {
        "memory": Inspector,
        "redis": RedisInspector,
        "rabbitmq": RabbitMQInspector,
        "kafka": KafkaInspector,
        "sqs": SQSInspector,
        "pubsub": PubSubInspector,
    }
    return inspector_types[config.broker](config)
