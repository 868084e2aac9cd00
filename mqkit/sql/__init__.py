"""A transactional outbox, its relay and an inbox, on SQLAlchemy 2."""

from mqkit.sql.inbox import Inbox
from mqkit.sql.outbox import Outbox
from mqkit.sql.relay import Relay
from mqkit.sql.tables import add_tables, create_tables
from mqkit.sql.unsent import OutboxStats, SetAside, Unsent

__all__ = [
    "Inbox",
    "Outbox",
    "OutboxStats",
    "Relay",
    "SetAside",
    "Unsent",
    "add_tables",
    "create_tables",
]
