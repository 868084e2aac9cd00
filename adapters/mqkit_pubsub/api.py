"""The gRPC methods in use, with plain protobufs, which are faster than the client's wrappers."""

from typing import Any, NamedTuple

from google.iam.v1 import iam_policy_pb2, policy_pb2
from google.protobuf.empty_pb2 import Empty
from google.pubsub_v1 import types


class Method(NamedTuple):
    path: str
    request: Any
    response: Any
    subject: str
    """The name of the request field that holds the topic or subscription."""


def _get_protobuf_type(name: str) -> Any:
    return Empty if name == "Empty" else getattr(types, name).pb()


def _define_method(path: str, request: str, response: str, subject: str) -> Method:
    return Method(
        f"/google.pubsub.v1.{path}",
        _get_protobuf_type(request),
        _get_protobuf_type(response),
        subject,
    )


def _define_iam_method(name: str, response: Any) -> Method:
    request = getattr(iam_policy_pb2, f"{name}Request")
    return Method(f"/google.iam.v1.IAMPolicy/{name}", request, response, "resource")


CREATE_TOPIC = _define_method("Publisher/CreateTopic", "Topic", "Topic", "name")
GET_TOPIC = _define_method("Publisher/GetTopic", "GetTopicRequest", "Topic", "topic")
DELETE_TOPIC = _define_method("Publisher/DeleteTopic", "DeleteTopicRequest", "Empty", "topic")
# Skips parsing the ids.
PUBLISH = _define_method("Publisher/Publish", "PublishRequest", "Empty", "topic")
LIST_SUBSCRIPTIONS = _define_method(
    "Publisher/ListTopicSubscriptions",
    "ListTopicSubscriptionsRequest",
    "ListTopicSubscriptionsResponse",
    "topic",
)
CREATE_SUBSCRIPTION = _define_method(
    "Subscriber/CreateSubscription", "Subscription", "Subscription", "name"
)
GET_SUBSCRIPTION = _define_method(
    "Subscriber/GetSubscription", "GetSubscriptionRequest", "Subscription", "subscription"
)
DELETE_SUBSCRIPTION = _define_method(
    "Subscriber/DeleteSubscription", "DeleteSubscriptionRequest", "Empty", "subscription"
)
SEEK = _define_method("Subscriber/Seek", "SeekRequest", "Empty", "subscription")
PULL = _define_method("Subscriber/Pull", "PullRequest", "PullResponse", "subscription")
ACKNOWLEDGE = _define_method(
    "Subscriber/Acknowledge", "AcknowledgeRequest", "Empty", "subscription"
)
MODIFY_ACK_DEADLINE = _define_method(
    "Subscriber/ModifyAckDeadline", "ModifyAckDeadlineRequest", "Empty", "subscription"
)
GET_POLICY = _define_iam_method("GetIamPolicy", policy_pb2.Policy)
SET_POLICY = _define_iam_method("SetIamPolicy", policy_pb2.Policy)
TEST_PERMISSIONS = _define_iam_method(
    "TestIamPermissions", iam_policy_pb2.TestIamPermissionsResponse
)
