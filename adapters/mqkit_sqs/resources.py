"""Lookup, creation and deletion of queues, topics and their subscriptions."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from msgspec.structs import replace

from mqkit.adapter import (
    Channel,
    ConfigError,
    Inlet,
    NotFound,
    Place,
    Unavailable,
    create_mismatch_error,
)
from mqkit_sqs.aws import AWS
from mqkit_sqs.names import (
    get_existing_queue,
    get_place_name,
    get_queue_name,
    get_resource_name,
    get_topic_name,
    is_group_queue,
)
from mqkit_sqs.queue import QUEUE_BYTES, Queue
from mqkit_sqs.subscribers import SNSSubscriberCheck
from mqkit_sqs.topic import Topic

RETENTION_SECONDS = 14 * 86400
MAX_RECEIVES = 1000
"""SQS's maximum `maxReceiveCount`. It is a fallback: the core dead-letters much earlier."""

_PROPAGATION_SECONDS = 1.0
"""The time after its creation for which AWS documents that a queue cannot be used."""
_REGION_IN_URL = re.compile(r"[/.]sqs(?:-fips)?\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.")
_FIFO = {
    "FifoQueue": "true",
    "DeduplicationScope": "messageGroup",
    "FifoThroughputLimit": "perMessageGroupId",
}


class Resources:
    def __init__(self, aws: AWS) -> None:
        self._aws = aws
        self._queues: dict[str, Queue] = {}
        self._topics: dict[str, Topic] = {}
        self._subscriber_checks: dict[Channel, SNSSubscriberCheck] = {}
        self._dead_letter_addresses: dict[Inlet, str] = {}
        self._usable_at = 0.0

    def get_topic(self, channel: Channel) -> Topic:
        address = channel.address or get_topic_name(channel)
        if address not in self._topics:
            arn = address if address.startswith("arn:") else self._aws.get_arn("sns", address)
            self._check_region(arn)
            self._topics[address] = Topic(self._aws, arn)
        return self._topics[address]

    def get_target(self, channel: Channel) -> Queue | Topic:
        """Return the queue or topic that receives the channel's sends."""
        return self.get_topic(channel) if channel.fanout else self.get_queue(Inlet(channel))

    def get_subscriber_check(self, channel: Channel) -> SNSSubscriberCheck:
        if existing := self._subscriber_checks.get(channel):
            return existing
        return self._subscriber_checks.setdefault(
            channel, SNSSubscriberCheck(self._aws, self.get_topic(channel), channel)
        )

    def get_queue(self, inlet: Inlet, place: Place = Place.RETRY) -> Queue:
        """Return the queue of `place`. By default the inlet's main queue, which holds retries."""
        if place is Place.DEAD:
            return self._resolve_queue(self._get_dead_letter_address(inlet))
        if place is Place.TRIALS:
            return self._resolve_queue(get_place_name(get_queue_name(inlet), place))
        return self._resolve_queue(get_existing_queue(inlet) or get_queue_name(inlet))

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        self._queues.clear()
        if not channel.address and not self._channel_exists(channel):
            self._check_definition(channel)
            if channel.fanout:
                name, fifo = (
                    get_topic_name(channel),
                    {"FifoTopic": "true"} if channel.ordered else {},
                )
                self._aws.send_request("sns", "create_topic", name, Name=name, Attributes=fifo)
        # Each step needs the previous one's queues, and SNS drops what a new queue refuses.
        for step in (self._declare_places, self._declare_queue, self._subscribe_queue):
            for inlet in inlets if channel.fanout else inlets or [Inlet(channel)]:
                step(inlet)
            sleep(max(0.0, self._usable_at - monotonic()))

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        queues = {
            get_queue_name(inlet) for inlet in (inlets if channel.fanout else [Inlet(channel)])
        }
        external_names = {
            get_resource_name(address)
            for inlet in (*inlets, Inlet(channel))
            for address in (get_existing_queue(inlet), inlet.dead_letter)
            if address
        }
        if channel.fanout:
            with suppress(NotFound):
                queues |= self._unsubscribe_queues(channel, external_names)
        for queue in queues:
            names = [queue, get_place_name(queue, Place.DEAD), get_place_name(queue, Place.TRIALS)]
            for name in names:
                if name not in external_names:
                    with suppress(NotFound):
                        self._resolve_queue(name).send_request("delete_queue")
        self._subscriber_checks.pop(channel, None)
        self._queues.clear()

    def _declare_places(self, inlet: Inlet) -> None:
        name, topic = get_queue_name(inlet), self._get_source_topic(inlet)
        if topic and topic.fifo != inlet.channel.ordered:
            raise ConfigError(f'topic "{topic.name}" is FIFO; declare it with ordered=True')
        has_own_dead_letters = self._get_dead_letter_address(inlet) == get_place_name(
            name, Place.DEAD
        )
        if has_own_dead_letters and not inlet.dead_letter:
            self._create_queue(get_place_name(name, Place.DEAD), topic)
        self.get_queue(inlet, Place.DEAD)
        self._create_queue(get_place_name(name, Place.TRIALS))

    def _declare_queue(self, inlet: Inlet) -> None:
        if get_existing_queue(inlet):
            return
        redrive_attributes = None
        if self.get_queue(inlet, Place.DEAD).fifo == inlet.channel.ordered:
            policy = {**self._get_dead_letter_target(inlet), "maxReceiveCount": MAX_RECEIVES}
            redrive_attributes = {"RedrivePolicy": json.dumps(policy)}
        self._create_queue(get_queue_name(inlet), self._get_source_topic(inlet), redrive_attributes)

    def _subscribe_queue(self, inlet: Inlet) -> None:
        name, topic = get_queue_name(inlet), self._get_source_topic(inlet)
        if not topic:
            return
        if (arn := self._aws.get_arn("sqs", name)) not in topic.list_subscriptions():
            self._allow_topic(self.get_queue(inlet), topic)
            attributes = {"RawMessageDelivery": "true"}
            if not inlet.dead_letter:  # Keeps the messages that SNS cannot deliver.
                self._allow_topic(self.get_queue(inlet, Place.DEAD), topic)
                attributes["RedrivePolicy"] = json.dumps(self._get_dead_letter_target(inlet))
            topic.send_request("subscribe", Protocol="sqs", Endpoint=arn, Attributes=attributes)
        self.get_subscriber_check(inlet.channel).add_expected(name, verified=True)

    def _get_source_topic(self, inlet: Inlet) -> Topic | None:
        """Return the topic that mqkit subscribes the inlet's queue to, if any."""
        return self.get_topic(inlet.channel) if inlet.channel.fanout and not inlet.address else None

    def _get_dead_letter_target(self, inlet: Inlet) -> dict[str, str]:
        arn = self.get_queue(inlet, Place.DEAD).get_attributes("QueueArn")["QueueArn"]
        return {"deadLetterTargetArn": arn}

    def _create_queue(
        self, name: str, topic: Topic | None = None, extra_attributes: dict[str, str] | None = None
    ) -> Queue:
        """Create a queue that `topic` may send to. An existing queue keeps its settings."""
        with suppress(NotFound):
            return self._resolve_queue(name)
        attributes = {
            "MessageRetentionPeriod": str(RETENTION_SECONDS),
            "MaximumMessageSize": str(QUEUE_BYTES),
            **(_FIFO if name.endswith(".fifo") else {}),
            **(extra_attributes or {}),
        }
        if topic:  # Set at creation, because a change takes up to a minute to apply.
            policy = {
                "Version": "2012-10-17",
                "Statement": [self._create_policy_statement(name, topic)],
            }
            attributes["Policy"] = json.dumps(policy)
        created = self._aws.send_request(
            "sqs", "create_queue", name, QueueName=name, Attributes=attributes
        )
        queue = self._queues[name] = Queue(self._aws, created["QueueUrl"])
        if not self._aws.is_emulated():
            self._usable_at = monotonic() + _PROPAGATION_SECONDS
        return queue

    def _allow_topic(self, queue: Queue, topic: Topic) -> None:
        """Add the permission for `topic` to the policy of `queue`, if it is missing."""
        text = queue.get_attributes("Policy").get("Policy") or '{"Version": "2012-10-17"}'
        if json.dumps(topic.arn) not in text:
            policy = json.loads(text)
            others = policy.get("Statement", [])
            others = others if isinstance(others, list) else [others]
            policy["Statement"] = [*others, self._create_policy_statement(queue.name, topic)]
            queue.send_request("set_queue_attributes", Attributes={"Policy": json.dumps(policy)})

    def _create_policy_statement(self, queue: str, topic: Topic) -> dict[str, Any]:
        return {
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": self._aws.get_arn("sqs", queue),
            "Condition": {"ArnEquals": {"aws:SourceArn": topic.arn}},
        }

    def _unsubscribe_queues(self, channel: Channel, external_names: set[str]) -> set[str]:
        """Unsubscribe mqkit's queues and return their names. Delete the topic if it is mqkit's."""
        topic, queues = self.get_topic(channel), set()
        for endpoint, arn in topic.list_subscriptions().items():
            name = get_resource_name(endpoint)
            is_own = is_group_queue(channel, name) and endpoint == self._aws.get_arn("sqs", name)
            if is_own and name not in external_names:
                self._aws.send_request("sns", "unsubscribe", topic.name, SubscriptionArn=arn)
                queues.add(name)
        if not channel.address:
            topic.send_request("delete_topic")
        return queues

    def _channel_exists(self, channel: Channel) -> bool:
        try:
            if channel.fanout:
                self.get_topic(channel).send_request("get_topic_attributes")
            else:
                self.get_queue(Inlet(channel))
        except NotFound:
            return False
        return True

    def _check_definition(self, channel: Channel) -> None:
        for fanout, ordered in ((False, False), (False, True), (True, False), (True, True)):
            other = replace(channel, fanout=fanout, ordered=ordered)
            existing = False
            # A user of queues may have no permission or route to SNS.
            with suppress(ConfigError, Unavailable):
                existing = other != channel and self._channel_exists(other)
            if existing:
                kind = "topic" if fanout else "queue"
                raise create_mismatch_error(
                    channel, f"an ordered {kind}" if ordered else f"a {kind}"
                )

    def _get_dead_letter_address(self, inlet: Inlet) -> str:
        """Return `dead_letter`, or an existing queue's redrive target, or mqkit's own queue."""
        if inlet not in self._dead_letter_addresses:
            address = inlet.dead_letter
            if not address and get_existing_queue(inlet):
                address = get_redrive_policy(self.get_queue(inlet)).get("deadLetterTargetArn")
            self._dead_letter_addresses[inlet] = address or get_place_name(
                get_queue_name(inlet), Place.DEAD
            )
        return self._dead_letter_addresses[inlet]

    def _resolve_queue(self, address: str) -> Queue:
        """Return the queue whose URL, ARN or name is `address`."""
        if queue := self._queues.get(address):
            return queue
        self._check_region(address)
        url = address
        if "://" not in address:
            name, owner = get_resource_name(address), {}
            if address.startswith("arn:"):
                owner = {"QueueOwnerAWSAccountId": address.split(":")[4]}
            url = self._aws.send_request("sqs", "get_queue_url", name, QueueName=name, **owner)[
                "QueueUrl"
            ]
        queue = self._queues[address] = Queue(self._aws, url)
        return queue

    def _check_region(self, address: str) -> None:
        """Refuse an address in another region: boto3 ignores the region in a queue URL."""
        if address.startswith("arn:"):
            parts = address.split(":")
            region = parts[3] if len(parts) == 6 else None
        elif match := _REGION_IN_URL.search(address):
            region = match[1]
        else:
            return
        if region != self._aws.get_region():
            raise ConfigError(
                f'"{address}" is not a queue or topic in {self._aws.get_region()}; '
                "correct it, or connect to its region"
            )


def get_redrive_policy(queue: Queue) -> dict[str, Any]:
    return dict(json.loads(queue.get_attributes("RedrivePolicy").get("RedrivePolicy") or "{}"))
