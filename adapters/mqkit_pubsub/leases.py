"""Pulling messages, and settling them by ack id."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched, repeat
from typing import Any

from mqkit.adapter import Delivery, Failures
from mqkit_pubsub.api import ACKNOWLEDGE, MODIFY_ACK_DEADLINE, PULL, Method
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.errors import PartialFailure

MAX_DEADLINE = 600
PULL_COUNT = 1000
_ACK_COUNT = 1000  # An ack id is about 200 bytes, and a request may have 512 KB.


def pull_messages(
    connection: Connection, subscription: str, count: int, timeout: float
) -> list[Any]:
    """Pull up to `count` messages from `subscription`, waiting up to `timeout` seconds."""
    request = PULL.request(subscription=subscription, max_messages=min(count, PULL_COUNT))
    response = (
        connection.send_request(PULL, request, timeout, is_long_poll=True) if timeout else None
    )
    if response is None:  # Distinguishes an empty subscription from a dead connection.
        request.return_immediately = True
        response = connection.send_request(PULL, request, connection.timeout)
    return list(response.received_messages)


def ack_deliveries(connection: Connection, deliveries: Sequence[Delivery]) -> Failures:
    return _settle_deliveries(connection, ACKNOWLEDGE, deliveries, repeat(None))


def set_deadlines(
    connection: Connection, deliveries: Sequence[Delivery], seconds: int | Sequence[int]
) -> Failures:
    """Set the ack deadlines to `seconds` from now: one value, or one each. Zero releases."""
    deadlines = repeat(seconds) if isinstance(seconds, int) else seconds
    return _settle_deliveries(connection, MODIFY_ACK_DEADLINE, deliveries, deadlines)


def _settle_deliveries(
    connection: Connection,
    method: Method,
    deliveries: Sequence[Delivery],
    deadlines: Iterable[int | None],
) -> Failures:
    groups = defaultdict(list)
    for index, (delivery, seconds) in enumerate(zip(deliveries, deadlines, strict=False)):
        groups[delivery.handle[0], seconds].append(index)
    batches, requests = [], []
    for (subscription, seconds), group in groups.items():
        for batch in batched(group, _ACK_COUNT, strict=False):
            ack_ids = [deliveries[index].handle[1] for index in batch]
            request = method.request(subscription=subscription, ack_ids=ack_ids)
            if seconds:
                request.ack_deadline_seconds = seconds
            batches.append(batch)
            requests.append(request)
    failures: Failures = {}
    for batch_index, error in connection.send_requests(
        method, requests, connection.timeout
    ).items():
        for index, ack_id in zip(batches[batch_index], requests[batch_index].ack_ids, strict=True):
            if not isinstance(error, PartialFailure):
                failures[index] = error
            elif ack_id in error.by_ack_id:
                failures[index] = error.by_ack_id[ack_id]
    return failures
