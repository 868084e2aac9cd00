"""The subscribers of an SNS topic. SNS confirms a message even if there is none."""

from contextlib import suppress

from mqkit.adapter import Channel, ConfigError, NotFound, Place, SubscriberCheck, Unavailable
from mqkit_sqs.aws import AWS
from mqkit_sqs.names import get_place_name, get_resource_name, is_group_queue
from mqkit_sqs.topic import Topic


class SNSSubscriberCheck(SubscriberCheck):
    """Also looks up the groups' queues, because deleting a queue leaves its subscription."""

    def __init__(self, aws: AWS, topic: Topic, channel: Channel) -> None:
        super().__init__(topic.name)
        self._aws = aws
        self._sns_topic = topic
        self._channel = channel
        self._seen_queues: set[str] = set()
        self._deleted_queues: set[str] = set()
        self._can_reach_sqs = True

    def list_endpoints(self) -> list[str]:
        """Return the subscribed endpoints, except groups' queues that are known to be deleted."""
        endpoints = self._sns_topic.list_subscriptions()
        names = [n for n in map(get_resource_name, endpoints) if is_group_queue(self._channel, n)]
        try:
            if self._can_reach_sqs:
                self._deleted_queues = set(filter(self._is_deleted, names))
        except ConfigError, Unavailable:  # A producer may have no permission or route to SQS.
            self._can_reach_sqs = bool(self._seen_queues)
        return [each for each in endpoints if get_resource_name(each) not in self._deleted_queues]

    def add_expected(self, name: str, *, verified: bool = False) -> None:
        self._seen_queues.add(name)
        super().add_expected(name, verified=verified)

    def find_subscribers(self, expected: set[str], timeout: float) -> tuple[set[str], set[str]]:
        reported = self._deleted_queues
        current = set(map(get_resource_name, self.list_endpoints()))
        newly_deleted = (self._deleted_queues - reported) & self._seen_queues
        return current, (expected - current) | newly_deleted

    def _is_deleted(self, queue: str) -> bool:
        if self._is_visible(queue):
            self._seen_queues.add(queue)
            return False
        # SQS also reports "does not exist" for a queue that this login may not access.
        return queue in self._seen_queues or self._is_visible(get_place_name(queue, Place.DEAD))

    def _is_visible(self, queue: str) -> bool:
        with suppress(NotFound):
            return bool(self._aws.send_request("sqs", "get_queue_url", queue, QueueName=queue))
        return False
