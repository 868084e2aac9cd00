"""The relay, which moves messages from the outbox to the broker."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any, Self

from sqlalchemy import Connection, Engine

from mqkit.adapter import Backoff
from mqkit.broker import Broker
from mqkit.clock import Duration, to_seconds
from mqkit.errors import Closed, ConfigError, Error, Unavailable
from mqkit.integration import (
    AsyncBroker,
    AutoResetEvent,
    check_count,
    get_sync_broker,
    handle_sigterm,
    start_thread,
)
from mqkit.sql.database import Database
from mqkit.sql.queries import RelayQueries
from mqkit.sql.row_sender import RowSender, SendReport
from mqkit.sql.rows import encode_json

log = logging.getLogger("mqkit")

_MIN_POLL_INTERVAL = 0.002
_TIME_SLICE = 0.1
"""The seconds spent on one destination's backlog before the other destinations are polled."""


class Relay:
    """Sends the messages committed to the outbox, at least once and under their original ids.

    Any number of relays can run. One at a time holds a destination's lock, which keeps every key
    in order.
    """

    def __init__(
        self,
        broker: Broker | AsyncBroker,
        database: Engine | str,
        *,
        schema: str | None = None,
        batch_size: int = 1000,
        poll: Duration = 0.1,
        lease: Duration = 30,
    ) -> None:
        """Create a relay. Durations are seconds or `timedelta`s.

        Args:
            broker: The sync or async broker to send to.
            database: A sync `Engine`, or a PostgreSQL or SQLite URL.
            schema: The schema of the outbox table. Defaults to the connection's.
            batch_size: The maximum number of rows in a batch. Defaults to 1,000.
            poll: The maximum interval between polls of an empty outbox. Defaults to 0.1 s.
            lease: On PostgreSQL, the time after which another relay takes over from one that is
                frozen or disconnected. Defaults to 30 s.
        """
        sync_broker = get_sync_broker(broker)
        if sync_broker is None:
            raise ConfigError("a relay takes a broker first: Relay(mqkit.connect(...), database)")
        self._broker = sync_broker
        self._batch_size = batch_size
        check_count(batch_size, "batch_size", maximum=100_000, optional=False)
        self._max_poll_interval = to_seconds(poll, "poll", positive=True)
        self._lease = to_seconds(lease, "lease", positive=True)
        self._database = Database.from_argument(database)
        self._queries = RelayQueries(self._database.dialect, schema, batch_size)
        self._senders: dict[str, RowSender] = {}
        self._stopping = False
        self._wakeup = AutoResetEvent()
        self._idle = threading.Event()
        self._idle.set()

    def drain(self) -> int:
        """Send until no row is waiting, and return the number of messages sent.

        If a destination fails, the others are drained first, and then its error is raised.
        """
        total, failures = 0, dict[str, Error]()
        while names := [name for name in self._list_destinations() if name not in failures]:
            for name in names:
                try:
                    sent_count = self._relay_batch(name)
                except Error as error:
                    failures[name] = error
                else:
                    total += sent_count or 0
                    if sent_count is None:
                        self._wakeup.wait(self._max_poll_interval)
        if failures:
            raise next(iter(failures.values()))
        return total

    def start(self) -> Self:
        """Relay on a background thread. Raises if the database is misconfigured, not if down."""
        if self._stopping or not self._idle.is_set():
            raise Closed("a relay can be started only once; create a new one")
        try:
            self._list_destinations()
        except Unavailable:
            pass
        except Error:
            self._database.close()
            raise
        self._idle.clear()
        start_thread("relay", self._run_thread)
        return self

    def run(self) -> None:
        """Relay until `stop`, SIGTERM or Ctrl-C, and then finish the batch in flight."""
        if self._stopping:
            return  # Another thread has already called `stop`.
        with handle_sigterm(self._request_stop), self:
            while not self._idle.wait(0.2):  # A wait without a timeout can miss a signal.
                pass

    def stop(self) -> None:
        """Finish the batch in flight and disconnect. The other rows stay in the outbox."""
        self._request_stop()
        self._idle.wait()
        self._database.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.start)

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.stop)

    def __repr__(self) -> str:
        return f"<Relay from {self._database}>"

    def _request_stop(self) -> None:
        self._stopping = True
        self._wakeup.set()

    def _run_thread(self) -> None:
        try:
            self._poll_until_stopped()
        finally:
            self._idle.set()

    def _poll_until_stopped(self) -> None:
        redact = self._broker.redact
        database_backoff = Backoff(f"read the outbox in {self._database}", redact)
        backoffs: dict[str, _DestinationBackoff] = {}
        interval = _MIN_POLL_INTERVAL
        while not self._stopping and not self._broker.closed:
            try:
                names = self._list_destinations()
            except Exception as error:
                self._wakeup.wait(database_backoff.record_failure(error))
                continue
            database_backoff.record_success()
            for name in names:
                if name not in backoffs:
                    backoffs[name] = _DestinationBackoff(f"relay the outbox to {name!r}", redact)
                if self._try_destination(name, backoffs[name]):
                    interval = 0
            self._wakeup.wait(interval)
            interval = min(max(interval * 2, _MIN_POLL_INTERVAL), self._max_poll_interval)

    def _try_destination(self, name: str, backoff: _DestinationBackoff) -> bool:
        """Return whether a batch was relayed. A failing destination does not delay the others."""
        started_at = monotonic()
        if self._stopping or started_at < backoff.retry_at:
            return False
        try:
            sent_count = self._relay_batch(name)
            # Listing the destinations costs a query, so send several full batches in a row.
            while sent_count == self._batch_size and monotonic() - started_at < _TIME_SLICE:
                sent_count = self._relay_batch(name)
        except Exception as error:
            # At least as long as the failure took, so that timeouts leave time for the others.
            delay = max(backoff.record_failure(error), monotonic() - started_at)
            backoff.retry_at = monotonic() + delay
            return False
        backoff.record_success()
        return sent_count is not None

    def _list_destinations(self) -> Sequence[str]:
        """Return the destinations that have rows to send."""
        with self._database.open_connection("AUTOCOMMIT") as connection:
            return connection.scalars(self._queries.select_destinations).all()

    def _relay_batch(self, name: str) -> int | None:
        """Return the number of rows sent, or None if another relay holds the destination's lock."""
        dialect, queries = self._database.dialect, self._queries
        sender = self._senders.setdefault(name, RowSender(self._broker, name))
        lock_name = f"relay {queries.table.fullname} {name}"
        with (
            self._database.open_connection() as connection,
            dialect.try_relay_lock(connection, lock_name, self._lease) as is_locked,
        ):
            if not is_locked:
                return None
            with connection.execute(queries.select_batch, {"name": name}) as result:
                batch: Sequence[Any] = result.cursor.fetchall()  # Tuples are cheaper than `Row`s.
            with dialect.keep_relay_lock(connection, self._lease):
                report = sender.send_rows(batch) if batch else SendReport()
            self._write_outcomes(connection, report)
        if report.set_aside:
            row_id, reason = next(iter(report.set_aside.items()))
            count = len(report.set_aside)
            log.error("set aside %d outbox rows for %r; row %d: %s", count, name, row_id, reason)
        if report.error and not (report.sent or report.set_aside):
            raise report.error
        return len(report.sent)

    def _write_outcomes(self, connection: Connection, report: SendReport) -> None:
        if report.sent:
            connection.execute(self._queries.delete_rows, {"ids": encode_json(report.sent)})
        if report.set_aside:
            reasons = [
                {"row": row_id, "reason": reason.encode("unicode_escape").decode()}
                for row_id, reason in report.set_aside.items()
            ]
            connection.execute(self._queries.set_aside_row, reasons)


class _DestinationBackoff(Backoff):
    retry_at = 0.0
    """The `monotonic` time before which the destination is skipped."""
