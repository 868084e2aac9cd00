"""Unary gRPC calls to the Pub/Sub emulator, with raw protobuf messages."""

from collections.abc import Sequence
from typing import Any

import grpc
from google.pubsub_v1 import types

from benchmarks.run_config import STALL_TIMEOUT, RunConfig


class PubSubStub:
    """Operates on the topic and the subscription named `config.name`."""

    def __init__(self, config: RunConfig) -> None:
        self._topic = f"projects/{config.project}/topics/{config.name}"
        self._subscription = f"projects/{config.project}/subscriptions/{config.name}"
        self._channel = grpc.insecure_channel(
            config.address, [("grpc.max_receive_message_length", -1)]
        )

    def create_resources(self) -> None:
        self._call_method("Publisher/CreateTopic", types.Topic.pb()(name=self._topic))
        subscription = types.Subscription.pb()(name=self._subscription, topic=self._topic)
        self._call_method("Subscriber/CreateSubscription", subscription)

    def delete_resources(self) -> None:
        subscription = types.DeleteSubscriptionRequest.pb()(subscription=self._subscription)
        self._call_method("Subscriber/DeleteSubscription", subscription)
        self._call_method("Publisher/DeleteTopic", types.DeleteTopicRequest.pb()(topic=self._topic))

    def publish_messages(self, bodies: Sequence[bytes]) -> None:
        request = types.PublishRequest.pb()(topic=self._topic)
        for body in bodies:
            request.messages.add(data=body)
        self._call_method("Publisher/Publish", request)

    def pull_messages(self) -> Sequence[Any]:
        request = types.PullRequest.pb()(
            subscription=self._subscription, max_messages=1000, return_immediately=True
        )
        response = self._call_method("Subscriber/Pull", request)
        return types.PullResponse.pb().FromString(response).received_messages

    def ack_messages(self, messages: Sequence[Any]) -> None:
        if ids := [message.ack_id for message in messages]:
            request = types.AcknowledgeRequest.pb()(subscription=self._subscription, ack_ids=ids)
            self._call_method("Subscriber/Acknowledge", request)

    def expire_leases(self) -> None:
        """Make every unacked message deliverable immediately."""
        request = types.SeekRequest.pb()(subscription=self._subscription, time={"seconds": 1})
        self._call_method("Subscriber/Seek", request)

    def close(self) -> None:
        self._channel.close()

    def _call_method(self, method: str, request: Any) -> bytes:
        call = self._channel.unary_unary(f"/google.pubsub.v1.{method}")
        return call(request.SerializeToString(), timeout=STALL_TIMEOUT)
