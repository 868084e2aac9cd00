"""Requests to one SNS topic."""

from collections.abc import Sequence
from typing import Any

from mqkit.adapter import Failures
from mqkit_sqs.aws import AWS
from mqkit_sqs.encoding import Entry
from mqkit_sqs.sending import send_entries

TOPIC_BYTES = 256 << 10


class Topic:
    def __init__(self, aws: AWS, arn: str) -> None:
        self.arn = arn
        self.name = arn.rpartition(":")[2]
        self.fifo = arn.endswith(".fifo")
        self._aws = aws

    def send_request(self, operation: str, **params: Any) -> Any:
        return self._aws.send_request("sns", operation, self.name, TopicArn=self.arn, **params)

    def list_subscriptions(self) -> dict[str, str]:
        """Return the subscription ARNs by endpoint. Pending and deleted ones are omitted."""
        page = self.send_request("list_subscriptions_by_topic")
        subscriptions = page["Subscriptions"]
        while token := page.get("NextToken"):
            page = self.send_request("list_subscriptions_by_topic", NextToken=token)
            subscriptions += page["Subscriptions"]
        arns = {each["Endpoint"]: each["SubscriptionArn"] for each in subscriptions}
        return {endpoint: arn for endpoint, arn in arns.items() if arn.startswith("arn:")}

    def has_tag(self, key: str) -> bool:
        tags = self._call_tagging("list_tags_for_resource").get("Tags", ())
        return any(tag["Key"] == key for tag in tags)

    def set_tag(self, key: str, present: bool) -> None:
        if present:
            self._call_tagging("tag_resource", Tags=[{"Key": key, "Value": "true"}])
        else:
            self._call_tagging("untag_resource", TagKeys=[key])

    def send(self, entries: Sequence[Entry], reserved_bytes: int) -> Failures:
        """Send `entries`, refusing any that is within `reserved_bytes` of the size limit."""
        return send_entries(self._publish_batch, self.name, entries, TOPIC_BYTES - reserved_bytes)

    def _call_tagging(self, operation: str, **params: Any) -> Any:
        return self._aws.send_request("sns", operation, self.name, ResourceArn=self.arn, **params)

    def _publish_batch(self, entries: list[Entry]) -> Any:
        for entry in entries:
            entry["Message"] = entry.pop("MessageBody")
            entry.pop("DelaySeconds", None)
        return self.send_request("publish_batch", PublishBatchRequestEntries=entries)
