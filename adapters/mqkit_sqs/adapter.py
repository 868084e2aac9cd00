"""The SQS adapter. A queue is an SQS queue, and a topic is an SNS topic with a queue per group."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mqkit.adapter import (
    NOTE_ROOM,
    URL,
    Adapter,
    Browser,
    Channel,
    ConfigError,
    EmptyBrowser,
    Error,
    Facilities,
    Failures,
    Inlet,
    Limits,
    NotFound,
    Place,
    Plan,
    Record,
    Stats,
    Subscription,
    Terms,
    Unavailable,
)
from mqkit_sqs.aws import AWS
from mqkit_sqs.browser import SQSBrowser
from mqkit_sqs.encoding import encode_record
from mqkit_sqs.names import (
    get_existing_queue,
    get_group_name,
    get_place_name,
    get_queue_name,
    get_resource_name,
    get_topic_name,
    is_group_queue,
)
from mqkit_sqs.queue import MAX_CONCURRENT_REQUESTS, QUEUE_BYTES
from mqkit_sqs.resources import MAX_RECEIVES, Resources, get_redrive_policy
from mqkit_sqs.sending import BATCH_COUNT
from mqkit_sqs.subscription import SQSSubscription
from mqkit_sqs.topic import TOPIC_BYTES

_ENCODING_OVERHEAD = 512
"""Bytes reserved for what encoding adds to a record: once in a send, and again in a copy."""
_COUNT_ATTRIBUTES = (
    "ApproximateNumberOfMessages",
    "ApproximateNumberOfMessagesNotVisible",
    "ApproximateNumberOfMessagesDelayed",
)
_QUEUE_PERMISSIONS = (
    "sqs:ChangeMessageVisibility",
    "sqs:DeleteMessage",
    "sqs:GetQueueAttributes",
    "sqs:GetQueueUrl",
    "sqs:ReceiveMessage",
    "sqs:SendMessage",
)
_TOPIC_PERMISSIONS = ("sns:ListSubscriptionsByTopic", "sns:Publish")
_QUEUE_TAG_PERMISSIONS = ("sqs:ListQueueTags", "sqs:TagQueue", "sqs:UntagQueue")
_TOPIC_TAG_PERMISSIONS = ("sns:ListTagsForResource", "sns:TagResource", "sns:UntagResource")
_MAX_DELAY = 900


class SQSAdapter(Adapter):
    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        super().__init__(url, timeout, client_options)
        self._aws = AWS(url, timeout, client_options)
        self._resources = Resources(self._aws)

    def limits(self, channel: Channel) -> Limits:
        _require_fifo(channel, channel.address)
        request_bytes = TOPIC_BYTES if channel.fanout else QUEUE_BYTES
        max_bytes = request_bytes - 2 * _ENCODING_OVERHEAD
        # SNS has no delay, and a FIFO queue has none per message.
        is_fifo = channel.ordered or (channel.address or "").endswith(".fifo")
        return Limits(
            # Any bare body may need base64. An envelope is text.
            max_bytes=max_bytes if channel.envelope else max_bytes * 3 // 4,
            batch_count=BATCH_COUNT,
            batch_bytes=request_bytes - 2 * NOTE_ROOM,
            parallel_sends=MAX_CONCURRENT_REQUESTS,
            timed_sends=False,
            ordered_batches=False,
            delay_steps=range(1, _MAX_DELAY + 1),
            # SQS refuses a visibility timeout that ends over 12 hours after the receive.
            max_hold=11 * 3600 - 60,
            max_lease=3600,
            duplicates=not channel.ordered,
            max_send_delay=0 if channel.fanout or is_fifo else _MAX_DELAY,
        )

    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        resources = []
        if channel.fanout and not channel.address:
            resources.append(("SNS topic", get_topic_name(channel)))
        for inlet in inlets:
            name = get_queue_name(inlet)
            if not get_existing_queue(inlet):
                resources.append(("SQS queue", name))
                if channel.fanout:
                    resources.append(("SNS subscription", name))
            if not inlet.dead_letter:
                resources.append(("SQS queue", get_place_name(name, Place.DEAD)))
            resources.append(("SQS queue", get_place_name(name, Place.TRIALS)))
        permissions = [*_QUEUE_PERMISSIONS, *(_TOPIC_PERMISSIONS if channel.fanout else ())]
        if not channel.address:
            permissions += _TOPIC_TAG_PERMISSIONS if channel.fanout else _QUEUE_TAG_PERMISSIONS
        return Plan(resources, permissions)

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        for inlet in inlets:
            if inlet.start == ("earliest" if channel.fanout else "latest"):
                raise ConfigError(
                    f'SQS cannot start "{inlet.name}" at the {inlet.start} message: a queue is '
                    "read from its start, and SNS keeps no history; omit start="
                )
        self._resources.declare(channel, inlets)

    def groups(self, channel: Channel) -> list[str] | None:
        if not channel.fanout:
            self._resources.get_queue(Inlet(channel))
            return [""]
        try:
            endpoints = self._resources.get_subscriber_check(channel).list_endpoints()
        except ConfigError:
            return None
        names = [get_resource_name(endpoint) for endpoint in endpoints]
        groups = [get_group_name(channel, name) for name in names if is_group_queue(channel, name)]
        return None if None in groups or (names and not groups) else sorted(filter(None, groups))

    def inspect(self, inlet: Inlet) -> Facilities:
        _require_fifo(inlet.channel, inlet.address)
        queue = self._resources.get_queue(inlet)
        limit = int(get_redrive_policy(queue).get("maxReceiveCount", MAX_RECEIVES))
        # A FIFO queue has no per-message delay. An ordered inlet puts only redrives there.
        places = set() if queue.fifo and not inlet.channel.ordered else {Place.RETRY}
        for place in (Place.DEAD, Place.TRIALS):
            with suppress(NotFound, ConfigError):
                self._resources.get_queue(inlet, place).get_attributes("QueueArn")
                places.add(place)
        # A retry is a new message, so mqkit's own redrive policy does not limit attempts.
        return Facilities(frozenset(places), limit if limit < MAX_RECEIVES else None)

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        self._resources.delete(channel, inlets)

    def stats(self, inlet: Inlet) -> Stats:
        counts = self._resources.get_queue(inlet).get_attributes(*_COUNT_ATTRIBUTES)
        ready, in_flight, delayed = (int(counts[name]) for name in _COUNT_ATTRIBUTES)
        dead = None
        with suppress(NotFound, ConfigError):
            counts = self._resources.get_queue(inlet, Place.DEAD).get_attributes(*_COUNT_ATTRIBUTES)
            dead = sum(int(counts[name]) for name in _COUNT_ATTRIBUTES)
        return Stats(ready, in_flight, delayed, dead)

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        try:
            if channel.fanout:
                self._resources.get_subscriber_check(channel).verify_subscribers(timeout)
            target = self._resources.get_target(channel)
            entries = [encode_record(record, fifo=target.fifo) for record in records]
            return target.send(entries, reserved_bytes=NOTE_ROOM + _ENCODING_OVERHEAD)
        except Unavailable as error:
            error.maybe_sent = False  # Only a lookup raises. A failed send is returned.
            raise

    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        queue = self._resources.get_queue(inlet, place)
        # A dead letter in its key's message group would hide the later ones from a browser.
        keep_order = place is Place.RETRY
        return queue.send(
            [encode_record(record, fifo=queue.fifo, keep_order=keep_order) for record in records]
        )

    def browse(self, inlet: Inlet, place: Place) -> Browser:
        queue = self._resources.get_queue(inlet, place)
        return EmptyBrowser() if place is Place.RETRY else SQSBrowser(queue)

    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        return SQSSubscription(self._resources.get_queue(inlet), terms, self._aws.poll_seconds)

    def has_flag(self, channel: Channel, flag: str) -> bool:
        # Tagging has its own permissions and a low rate limit, and a consumer may have no route to
        # SNS. None of these may stop a consumer or a send.
        with suppress(Error):
            if not channel.address:
                return self._resources.get_target(channel).has_tag(f"mqkit-{flag}")
        return False

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        with suppress(Error):
            if not channel.address and self.has_flag(channel, flag) != value:
                self._resources.get_target(channel).set_tag(f"mqkit-{flag}", value)

    def close(self) -> None:
        self._aws.close()


def _require_fifo(channel: Channel, address: str | None) -> None:
    if channel.ordered and address and not address.endswith(".fifo"):
        raise ConfigError(
            f'"{address}" is not FIFO, so it cannot keep order; use one that is, or ordered=False'
        )
