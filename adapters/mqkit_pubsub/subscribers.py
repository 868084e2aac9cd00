"""The subscriptions of a topic. Pub/Sub confirms a message even if there is none."""

from contextlib import suppress

from mqkit.adapter import NotFound, SubscriberCheck
from mqkit_pubsub import api
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.errors import PermissionDenied


class PubSubSubscriberCheck(SubscriberCheck):
    permission_error = PermissionDenied

    def __init__(self, connection: Connection, topic: str) -> None:
        super().__init__(topic)
        self._connection = connection
        self._topic_path = topic

    def list_subscriptions(self, timeout: float) -> list[str]:
        """Return the paths of the topic's subscriptions. `timeout` is per page, in seconds."""
        request = api.LIST_SUBSCRIPTIONS.request(topic=self._topic_path, page_size=1000)
        paths: list[str] = []
        while True:
            page = self._connection.send_request(api.LIST_SUBSCRIPTIONS, request, timeout)
            paths += page.subscriptions
            if not page.next_page_token:
                return paths
            request.page_token = page.next_page_token

    def find_subscribers(self, expected: set[str], timeout: float) -> tuple[set[str], set[str]]:
        listed = set(self.list_subscriptions(timeout))
        # The list may omit a new subscription.
        removed = {path for path in expected - listed if not self._is_attached(path, timeout)}
        return (listed | expected) - removed, removed

    def _is_attached(self, path: str, timeout: float) -> bool:
        """A subscription outlives its topic, and receives nothing from a recreated one."""
        request = api.GET_SUBSCRIPTION.request(subscription=path)
        with suppress(NotFound):
            subscription = self._connection.send_request(api.GET_SUBSCRIPTION, request, timeout)
            return subscription.topic.startswith("projects/") and not subscription.detached
        return False
