"""Send one destination's outbox rows and decide each row's outcome, without database access."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from mqkit.broker import Broker
from mqkit.destinations import Destination
from mqkit.errors import BatchError, ConfigError, Error, MessageTooLarge, PayloadError, SendOutcome
from mqkit.outgoing import Encoded
from mqkit.sql import rows

type Row = tuple[int, int, str, str, bytes]
"""An outbox row's id, version, options, fields and body."""


@dataclass
class SendReport:
    """The outcomes of a batch, by row id. Rows that are not listed stay in the outbox."""

    sent: list[int] = field(default_factory=list)
    set_aside: dict[int, str] = field(default_factory=dict)
    error: Error | None = None
    """The first error of the rows that stay."""


class RowSender:
    def __init__(self, broker: Broker, destination_name: str) -> None:
        self._broker = broker
        self._destination_name = destination_name
        self._refused_once: set[int] = set()
        """The rows that the broker refused while it accepted a later row."""

    def send_rows(self, batch: Sequence[Row]) -> SendReport:
        """Send the leading rows of `batch` that have the same version and destination options."""
        report = SendReport()
        first_id, version, options = batch[0][:3]
        if version != rows.VERSION:
            # Skipping the row would break the order, so wait for a newer relay.
            raise ConfigError(f"outbox row {first_id} is in format {version}; upgrade this relay")
        messages, now = {}, time.time()
        destination = None
        for row_id, row_version, row_options, fields, body in batch:
            if row_version != version or row_options != options:
                break
            try:
                destination = destination or rows.load_destination(self._destination_name, options)
                messages[row_id] = rows.load_message(fields, body, now)
            except (msgspec.MsgspecError, ConfigError) as error:
                report.set_aside[row_id] = f"the row cannot be read: {error}"
        if destination:
            try:
                self._broker.producer(destination).send_batch(messages.values())
                report.sent += messages
            except BatchError as error:
                self._classify_outcomes(destination, messages, error.outcomes, report)
        return report

    def _classify_outcomes(
        self,
        destination: Destination[Any],
        messages: dict[int, Encoded],
        outcomes: list[SendOutcome],
        report: SendReport,
    ) -> None:
        errors = {row_id: outcome.error for row_id, outcome in zip(messages, outcomes, strict=True)}
        # A ConfigError is usually caused by the destination or the login. It is attributed to a
        # row only if the broker has twice refused that row and accepted a later one.
        last_sent_id = max((row_id for row_id, error in errors.items() if not error), default=0)
        refused = {row_id for row_id, error in errors.items() if isinstance(error, ConfigError)}
        refused_alone = {row_id for row_id in refused if row_id < last_sent_id}
        refused_twice = refused_alone & self._refused_once
        self._refused_once = refused_alone | (refused & self._refused_once)
        blocked_keys: set[str | None] = set()
        for row_id, error in errors.items():
            key = messages[row_id].record.key
            if key in blocked_keys:
                continue  # Even if it was confirmed, it must be sent again after the failed row.
            if error is None:
                report.sent.append(row_id)
                continue
            if row_id in refused_twice or isinstance(error, MessageTooLarge | PayloadError):
                report.set_aside[row_id] = str(error)
            else:
                report.error = report.error or error
            if destination.ordered:
                blocked_keys.add(key)
