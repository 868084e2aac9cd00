"""Batch sends to a topic."""

from collections import defaultdict
from collections.abc import Sequence
from time import time
from typing import Any

from mqkit.adapter import Failures, MessageTooLarge, Record
from mqkit_pubsub.api import PUBLISH
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.encoding import encode_record, get_ordering_key

REQUEST_BYTES = 10_000_000
REQUEST_COUNT = 1000


def publish_records(
    connection: Connection,
    topic: str,
    records: Sequence[Record],
    timeout: float,
    *,
    ordered: bool,
    is_place: bool,
) -> Failures:
    """Publish `records` with one request for each ordering key, as Pub/Sub requires.

    The records of one key succeed or fail together, and a failure does not block later sends.

    Args:
        connection: The connection to use.
        topic: The topic's path.
        records: One batch.
        timeout: The limit for all requests, in seconds.
        ordered: Whether keys are ordering keys.
        is_place: Whether the topic is a `Place`. Only there may a message have a due time, or
            headers that precede its body.
    """
    now = time() if is_place else None
    failures: Failures = {}
    requests: dict[str, Any] = defaultdict(lambda: PUBLISH.request(topic=topic))
    indexes: dict[str, list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        data, attributes = encode_record(record, now)
        if data is not record.body and not is_place:
            failures[index] = MessageTooLarge(
                f'the headers of a message for "{topic}" do not fit Pub/Sub\'s attributes; '
                "make them smaller, or send it in an envelope"
            )
            continue
        key = (
            ""
            if record.key is None
            else get_ordering_key(record.key, record.native, ordered=ordered)
        )
        requests[key].messages.add(data=data, attributes=attributes, ordering_key=key)
        indexes[key].append(index)
    batches = list(indexes.values())
    for batch_index, error in connection.send_requests(
        PUBLISH, list(requests.values()), timeout
    ).items():
        failures |= dict.fromkeys(batches[batch_index], error)
    return failures
