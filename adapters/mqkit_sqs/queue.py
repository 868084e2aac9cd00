"""Requests to one SQS queue."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

from mqkit.adapter import Delivery, Error, Failures, LeaseLost, Pool
from mqkit_sqs.aws import AWS
from mqkit_sqs.encoding import TRACE_ATTRIBUTE, Entry, decode_message
from mqkit_sqs.errors import convert_error_code
from mqkit_sqs.sending import BATCH_COUNT, send_entries

QUEUE_BYTES = 1 << 20
MAX_CONCURRENT_REQUESTS = 16
"""The limit for each kind of request: sends, polls and acks."""

_SYSTEM_ATTRIBUTES = ["ApproximateReceiveCount", "MessageGroupId", "SentTimestamp", TRACE_ATTRIBUTE]
_EXPIRED_HANDLE_CODES = ("ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue")


class Queue:
    def __init__(self, aws: AWS, url: str) -> None:
        self.name = url.rpartition("/")[2]
        self.fifo = url.endswith(".fifo")
        self._aws = aws
        self._url = url
        self._pool = Pool("mqkit-sqs-settle")

    def send_request(self, operation: str, **params: Any) -> Any:
        return self._aws.send_request("sqs", operation, self.name, QueueUrl=self._url, **params)

    def get_attributes(self, *names: str) -> dict[str, str]:
        response = self.send_request("get_queue_attributes", AttributeNames=list(names))
        return dict(response.get("Attributes", {}))

    def has_tag(self, key: str) -> bool:
        return key in self.send_request("list_queue_tags").get("Tags", {})

    def set_tag(self, key: str, present: bool) -> None:
        if present:
            self.send_request("tag_queue", Tags={key: "true"})
        else:
            self.send_request("untag_queue", TagKeys=[key])

    def send(self, entries: Sequence[Entry], reserved_bytes: int = 0) -> Failures:
        """Send `entries`, refusing any that is within `reserved_bytes` of the size limit."""
        return send_entries(self._send_batch, self.name, entries, QUEUE_BYTES - reserved_bytes)

    def receive(self, count: int, *, timeout: int, lease: int) -> list[Delivery]:
        """Wait up to `timeout` seconds for `count` messages, and lease them for `lease` seconds."""
        response = self.send_request(
            "receive_message",
            MaxNumberOfMessages=count,
            WaitTimeSeconds=timeout,
            VisibilityTimeout=lease,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=_SYSTEM_ATTRIBUTES,
        )
        return [decode_message(message) for message in response.get("Messages", ())]

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        return self._settle_deliveries("delete_message_batch", deliveries)

    def set_leases(self, deliveries: Sequence[Delivery], seconds: int) -> Failures:
        """Set the visibility timeout of `deliveries` to `seconds` from now."""
        return self._settle_deliveries(
            "change_message_visibility_batch", deliveries, VisibilityTimeout=seconds
        )

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        return self.set_leases(deliveries, 0)

    def _send_batch(self, entries: list[Entry]) -> Any:
        if len(entries) > 1:
            return self.send_request("send_message_batch", Entries=entries)
        # SendMessage is a sixth faster than a batch of one.
        return self.send_request(
            "send_message", **{k: v for k, v in entries[0].items() if k != "Id"}
        )

    def _settle_deliveries(
        self, operation: str, deliveries: Sequence[Delivery], **fields: int
    ) -> Failures:
        """Call `operation` with concurrent batches of ten."""
        entries: list[Entry] = [
            {"Id": str(i), "ReceiptHandle": d.handle, **fields} for i, d in enumerate(deliveries)
        ]
        request_errors: list[Error] = []

        def settle_batch(batch: list[Entry]) -> Failures:
            if not request_errors:  # Fail fast, so that an outage costs one timeout.
                try:
                    return self._get_failures(self.send_request(operation, Entries=batch))
                except Error as error:
                    request_errors.append(error)
            return dict.fromkeys([int(entry["Id"]) for entry in batch], request_errors[0])

        batches = [list(batch) for batch in batched(entries, BATCH_COUNT, strict=False)]
        results = self._pool.map(settle_batch, batches, MAX_CONCURRENT_REQUESTS)
        return {index: error for failed in results for index, error in failed.items()}

    def _get_failures(self, response: Any) -> Failures:
        operation_text = f'settling a message of "{self.name}"'
        return {
            int(failed["Id"]): LeaseLost(
                f"{operation_text} failed: its visibility timeout has passed"
            )
            if failed["Code"].endswith(_EXPIRED_HANDLE_CODES)
            else convert_error_code(
                operation_text, failed["Code"], failed.get("Message", ""), failed["SenderFault"]
            )
            for failed in response.get("Failed", ())
        }
