"""A consumer's membership of an inlet. One lease per member covers all its deliveries."""

import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from sqlite3 import Connection

from mqkit.adapter import (
    Channel,
    Delivery,
    Error,
    Failures,
    Subscription,
    SubscriptionLost,
    Terms,
    partition_of,
    share_of,
)
from mqkit_sqlite import messages
from mqkit_sqlite.database import Database
from mqkit_sqlite.messages import DELAYED, IDS, encode_ids, encode_json, query_value

# Other processes cannot notify this one, so it polls, and backs off while idle. In seconds.
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.001, 0.05
_CLOSE_TIMEOUT = 1.0

_READY = """
    SELECT id FROM mqkit_messages
    WHERE inlet = :inlet AND holder = 0 AND shelf = part.value AND due = 0 ORDER BY id"""
_LEASED_BY_OTHERS = """
    SELECT 1 FROM mqkit_messages WHERE inlet = :inlet AND shelf = part.value
    AND holder IN (SELECT id FROM mqkit_members WHERE inlet = :inlet AND id != :member)"""
_READY_PARTITIONS = f"""
    SELECT group_concat(part.value) FROM json_each(:partitions) AS part
    WHERE EXISTS ({_READY}) AND NOT (:ordered AND EXISTS ({_LEASED_BY_OTHERS}))"""
# Oldest first, with a limit per partition so that none starves.
_NEXT = f"""
    SELECT head.id FROM json_each(:partitions) AS part CROSS JOIN mqkit_messages AS head
    WHERE head.id IN ({_READY} LIMIT :limit_per_partition) ORDER BY head.id LIMIT :limit"""
_HAS_PASSED_DEADLINE = f"""
    SELECT EXISTS (SELECT 1 FROM mqkit_members WHERE inlet = :inlet AND expires < :now)
    OR EXISTS (SELECT 1 FROM mqkit_messages
        WHERE inlet = :inlet AND holder = 0 AND shelf = {DELAYED} AND due <= :now)"""
# The unary plus makes the query planner use the primary key.
_LEASED_BY_MEMBER = f"id IN {IDS} AND +holder = :member"


class SQLiteSubscription(Subscription):
    """Implements `mqkit.adapter.Subscription`.

    A member reads an ordered partition that is assigned to it once no other member has any of that
    partition's messages in flight, so ownership is not stored.
    """

    def __init__(self, database: Database, channel: Channel, inlet_id: int, terms: Terms) -> None:
        self._database = database
        self._channel = channel
        self._inlet_id = inlet_id
        self._terms = terms
        self._member_id = secrets.randbits(62) + 1
        self._parameters = {
            "inlet": inlet_id,
            "member": self._member_id,
            "ordered": channel.ordered,
        }
        self._in_flight: dict[int, Delivery] = {}  # Tracked only on an ordered channel.
        self._assigned = range(0)
        self._revoking: set[int] = set()
        self._poll_interval = _MIN_POLL_INTERVAL
        self._woken = False
        self._wakeup = threading.Event()

    def insert_member(self, db: Connection) -> None:
        """Add this member to the inlet, within the write transaction on `db`."""
        member = (self._member_id, self._inlet_id, time.time() + self._terms.lease)
        db.execute("INSERT INTO mqkit_members (id, inlet, expires) VALUES (?, ?, ?)", member)

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        deadline = time.monotonic() + timeout
        while True:
            self._wakeup.clear()
            partitions, has_work = self._poll_partitions()
            if has_work and (deliveries := self._lease_messages(partitions, limit)):
                self._poll_interval = _MIN_POLL_INTERVAL
                return deliveries
            remaining = deadline - time.monotonic()
            if remaining <= 0 or self._woken:
                self._woken = False
                return []
            self._wakeup.wait(min(self._poll_interval, remaining))
            self._poll_interval = min(self._poll_interval * 1.2, _MAX_POLL_INTERVAL)

    def idle(self) -> None:
        if self._channel.ordered:
            self._poll_partitions()

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        return self._settle_deliveries("DELETE FROM mqkit_messages", deliveries, durable=confirm)

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        return self._settle_deliveries(
            "UPDATE mqkit_messages SET holder = 0", deliveries, durable=False
        )

    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        with self._database.begin_write(durable=False) as db:
            self._require_membership(db)
            extension = (time.time() + self._terms.lease, self._member_id)
            db.execute("UPDATE mqkit_members SET expires = ? WHERE id = ?", extension)
        return {}

    def notify_added(self) -> None:
        """Poll now, because this process has added messages to the inlet."""
        self._wakeup.set()

    def wake(self) -> None:
        self._woken = True
        self._wakeup.set()

    def close(self) -> None:
        with (
            suppress(Error),
            self._database.begin_write(durable=False, timeout=_CLOSE_TIMEOUT) as db,
        ):
            messages.evict_member(db, self._inlet_id, self._member_id)

    def _settle_deliveries(
        self, statement: str, deliveries: Sequence[Delivery], *, durable: bool
    ) -> Failures:
        with self._database.begin_write(durable=durable) as db:
            self._require_membership(db)
            db.execute(
                f"{statement} WHERE {_LEASED_BY_MEMBER}",
                {"ids": encode_ids(deliveries), "member": self._member_id},
            )
            if self._channel.ordered:  # Before the commit, after which they can be leased again.
                for delivery in deliveries:
                    self._in_flight.pop(delivery.handle, None)
        return {}

    def _require_membership(self, db: Connection) -> list[str]:
        """Return the inlet's member ids. Raises `SubscriptionLost` if this member is not one."""
        query = "SELECT group_concat(id) FROM mqkit_members WHERE inlet = :inlet"
        members = (query_value(db, query, self._parameters) or "").split(",")
        if str(self._member_id) not in members:
            raise SubscriptionLost("the consumer's lease expired, or its group was deleted")
        return members

    def _poll_partitions(self) -> tuple[Sequence[int], bool]:
        """Return the readable partitions, and whether there is work that needs the write lock."""
        with self._database.begin_read() as db:
            assigned = self._get_assignment(self._require_membership(db))
            has_passed_deadline = query_value(
                db, _HAS_PASSED_DEADLINE, {**self._parameters, "now": time.time()}
            )
            has_work = bool(has_passed_deadline or self._find_ready_partitions(db, [*assigned]))
        self._recall_unassigned(assigned)
        return [index for index in assigned if index not in self._revoking], has_work

    def _get_assignment(self, members: list[str]) -> range:
        if not self._channel.ordered:
            return range(1)
        return share_of(str(self._member_id), members, self._channel.partitions)

    def _find_ready_partitions(self, db: Connection, partitions: Sequence[int]) -> list[int]:
        found = query_value(
            db, _READY_PARTITIONS, {**self._parameters, "partitions": encode_json(partitions)}
        )
        return [*map(int, found.split(","))] if found else []

    def _lease_messages(self, partitions: Sequence[int], limit: int) -> list[Delivery]:
        with self._database.begin_write(durable=False) as db:
            messages.process_deadlines(db, self._inlet_id)
            self._require_membership(db)
            if not (ready_partitions := self._find_ready_partitions(db, partitions)):
                return []
            limit_per_partition = -(-limit // len(ready_partitions))
            parameters = {
                **self._parameters,
                "partitions": encode_json(ready_partitions),
                "limit_per_partition": limit_per_partition,
                "limit": limit,
            }
            deliveries = messages.select_deliveries(db, _NEXT, parameters)
            lease_parameters = {"member": self._member_id, "ids": encode_ids(deliveries)}
            db.execute(
                f"UPDATE mqkit_messages SET holder = :member WHERE id IN {IDS}", lease_parameters
            )
        if self._channel.ordered:
            self._in_flight.update({delivery.handle: delivery for delivery in deliveries})
        return deliveries

    def _recall_unassigned(self, assigned: range) -> None:
        """Recall the deliveries of other partitions. Each is `_revoking` until they are settled."""
        if assigned == self._assigned and not self._revoking:
            return
        self._assigned, count = assigned, self._channel.partitions
        in_flight = [(partition_of(d.key, count), d) for d in list(self._in_flight.values())]
        self._revoking &= {index for index, _ in in_flight}
        if revoked := {index for index, _ in in_flight if index not in assigned} - self._revoking:
            self._revoking |= revoked
            self._terms.recall([delivery for index, delivery in in_flight if index in revoked])
