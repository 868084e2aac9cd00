"""The upper bound: manually batched loops on each client's public API, with no envelope."""

import queue
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched
from typing import Any

from msgspec.json import decode, encode
lazy import boto3
lazy import pika
lazy from confluent_kafka import Consumer, Producer
lazy from redis import Redis

from benchmarks.clients.base import Client
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import BenchmarkError, Payload, RunConfig
lazy from benchmarks.pubsub import PubSubStub


class RawClient(Client):
    batch_size = 1000
    thread_count = 1

    def send_bodies(self, bodies: list[bytes]) -> None:
        raise NotImplementedError

    def run_consumer(self, counter: HandlerCounter) -> None:
        raise NotImplementedError

    def send_each(self, payloads: Iterable[Payload]) -> None:
        for payload in payloads:
            self.send_bodies([encode(payload)])

    def send_bulk(self, payloads: list[Payload]) -> None:
        def send_part(part: list[Payload]) -> None:
            for bodies in self.encode_batches(part):
                self.send_bodies(bodies)

        self.distribute_sends(send_part, payloads, self.thread_count)

    def start(self, counter: HandlerCounter) -> None:
        self.start_consumer_threads(self.run_consumer, counter, self.thread_count)

    def encode_batches(self, payloads: list[Payload]) -> Iterator[list[bytes]]:
        size = max(1, min(self.batch_size, 900_000 // self.config.payload_bytes))
        for batch in batched(payloads, size, strict=False):
            yield [encode(payload) for payload in batch]


class MemoryClient(RawClient):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.queue: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()

    def send_bodies(self, bodies: list[bytes]) -> None:
        self.queue.put(bodies)

    def run_consumer(self, counter: HandlerCounter) -> None:
        while not self.stopping.is_set():
            with suppress(queue.Empty):
                for body in self.queue.get(timeout=0.05):
                    counter.record_message(decode(body)["n"])


class RedisClient(RawClient):
    ADD_ALL_SCRIPT = (
        "for _, body in ipairs(ARGV) do redis.call('XADD', KEYS[1], '*', 'b', body) end"
    )

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.redis: Any = Redis.from_url(config.url, protocol=2)
        self.add_all = self.redis.register_script(self.ADD_ALL_SCRIPT)
        if not self.redis.exists(config.name):
            self.redis.xgroup_create(config.name, config.name, id="0", mkstream=True)

    def send_bodies(self, bodies: list[bytes]) -> None:
        if len(bodies) == 1:
            self.redis.xadd(self.config.name, {"b": bodies[0]})
        else:
            self.add_all([self.config.name], bodies)

    def run_consumer(self, counter: HandlerCounter) -> None:
        name = self.config.name
        while not self.stopping.is_set():
            for _, entries in self.redis.xreadgroup(name, "one", {name: ">"}, self.batch_size, 100):
                for _, fields in entries:
                    counter.record_message(decode(fields[b"b"])["n"])
                self.redis.xack(name, name, *[id for id, _ in entries])

    def close(self) -> None:
        super().close()
        self.redis.close()


class RabbitMQClient(RawClient):
    """Sends on pika's callback API, because its blocking API waits for each confirm."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.parameters = pika.URLParameters(config.url)
        self.persistent = pika.BasicProperties(delivery_mode=2)
        self.unconfirmed: set[int] = set()
        self.sent_count = self.max_unconfirmed = 0
        self.connection = pika.SelectConnection(
            self.parameters,
            on_open_callback=lambda opened: opened.channel(on_open_callback=self.on_channel),
            on_close_callback=lambda closed, _: closed.ioloop.stop(),
        )
        self.connection.ioloop.start()

    def on_channel(self, channel: Any) -> None:
        self.channel = channel
        channel.confirm_delivery(self.on_confirm, lambda _: self.connection.ioloop.stop())

    def on_confirm(self, frame: Any) -> None:
        confirm = frame.method
        if confirm.NAME != "Basic.Ack":
            raise BenchmarkError("RabbitMQ nacked a published message")
        self.unconfirmed.discard(confirm.delivery_tag)
        if confirm.multiple:
            self.unconfirmed = {tag for tag in self.unconfirmed if tag > confirm.delivery_tag}
        if len(self.unconfirmed) <= self.max_unconfirmed:
            self.connection.ioloop.stop()

    def send_bodies(self, bodies: list[bytes], max_unconfirmed: int = 0) -> None:
        """Return once at most `max_unconfirmed` messages are unconfirmed."""
        for body in bodies:
            self.channel.basic_publish("", self.config.name, body, self.persistent)
        self.unconfirmed.update(range(self.sent_count + 1, self.sent_count + len(bodies) + 1))
        self.sent_count, self.max_unconfirmed = self.sent_count + len(bodies), max_unconfirmed
        while len(self.unconfirmed) > max_unconfirmed:
            self.connection.ioloop.start()

    def send_bulk(self, payloads: list[Payload]) -> None:
        for bodies in self.encode_batches(payloads):
            self.send_bodies(bodies, max_unconfirmed=len(bodies) - 1)
        self.send_bodies([])

    def run_consumer(self, counter: HandlerCounter) -> None:
        def handle_message(_: Any, method: Any, __: Any, body: bytes) -> None:
            nonlocal unacked_tag
            counter.record_message(decode(body)["n"])
            unacked_tag = method.delivery_tag
            if unacked_tag % 250 == 0:
                ack_handled()

        def ack_handled() -> None:
            nonlocal unacked_tag
            if unacked_tag:
                channel.basic_ack(unacked_tag, multiple=True)
                unacked_tag = 0

        unacked_tag = 0
        with pika.BlockingConnection(self.parameters) as connection:
            channel = connection.channel()
            channel.basic_qos(prefetch_count=self.batch_size)
            channel.basic_consume(self.config.name, handle_message)
            while not self.stopping.is_set():
                connection.process_data_events(0.05)
                ack_handled()

    def close(self) -> None:
        super().close()
        self.connection.close()
        self.connection.ioloop.start()


class KafkaClient(RawClient):
    batch_size = 10_000

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.errors: list[Any] = []
        self.producer = Producer(
            {
                "bootstrap.servers": config.address,
                "enable.idempotence": True,
                "queue.buffering.max.messages": 2_000_000,
                "delivery.report.only.error": True,
                "on_delivery": lambda error, _: self.errors.append(error),
            }
        )
        self.producer.list_topics(config.name)

    def send_bodies(self, bodies: Iterable[bytes]) -> None:
        produce, name = self.producer.produce, self.config.name
        for body in bodies:
            produce(name, body)
        self.producer.flush()
        if self.errors:
            raise BenchmarkError(self.errors[0])

    def send_bulk(self, payloads: list[Payload]) -> None:
        self.send_bodies(map(encode, payloads))

    def run_consumer(self, counter: HandlerCounter) -> None:
        consumer = Consumer(
            {
                "bootstrap.servers": self.config.address,
                "group.id": self.config.name,
                "auto.offset.reset": "earliest",
                "enable.auto.commit": False,
                "fetch.queue.backoff.ms": 10,
            }
        )
        consumer.subscribe([self.config.name])
        while not self.stopping.is_set():
            if first := consumer.poll(0.05):
                for record in (first, *consumer.consume(self.batch_size, 0)):
                    counter.record_message(decode(record.value())["n"])
                consumer.commit()
        consumer.close()


class SQSClient(RawClient):
    batch_size = 10
    thread_count = 4

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.sqs = boto3.client("sqs", config.region, endpoint_url=f"http://{config.address}")
        self.url = self.sqs.get_queue_url(QueueName=config.name)["QueueUrl"]

    def send_bodies(self, bodies: list[bytes]) -> None:
        entries = [{"Id": str(i), "MessageBody": body.decode()} for i, body in enumerate(bodies)]
        if failed := self.sqs.send_message_batch(QueueUrl=self.url, Entries=entries).get("Failed"):
            raise BenchmarkError(failed)

    def run_consumer(self, counter: HandlerCounter) -> None:
        while not self.stopping.is_set():
            response = self.sqs.receive_message(QueueUrl=self.url, MaxNumberOfMessages=10)
            handled = []
            for message in response.get("Messages", ()):
                counter.record_message(decode(message["Body"])["n"])
                handled.append({"Id": str(len(handled)), "ReceiptHandle": message["ReceiptHandle"]})
            if handled:
                self.sqs.delete_message_batch(QueueUrl=self.url, Entries=handled)


class PubSubClient(RawClient):
    thread_count = 2

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.pubsub = PubSubStub(config)

    def send_bodies(self, bodies: list[bytes]) -> None:
        self.pubsub.publish_messages(bodies)

    def run_consumer(self, counter: HandlerCounter) -> None:
        while not self.stopping.is_set():
            received = self.pubsub.pull_messages()
            for received_message in received:
                counter.record_message(decode(received_message.message.data)["n"])
            self.pubsub.ack_messages(received)

    def close(self) -> None:
        super().close()
        self.pubsub.close()


def create_client(config: RunConfig) -> Client:
    client_types = {
        "memory": MemoryClient,
        "redis": RedisClient,
        "rabbitmq": RabbitMQClient,
        "kafka": KafkaClient,
        "sqs": SQSClient,
        "pubsub": PubSubClient,
    }
    return client_types[config.broker](config)
