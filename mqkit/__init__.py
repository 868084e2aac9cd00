"""One messaging API, with the same promises on every broker."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from mqkit.adapter import Limits, Plan, Stats
from mqkit.app import App, Workers
from mqkit.broker import Broker, connect
from mqkit.codec import Codec
from mqkit.consumer import Consumer
from mqkit.dead_letters import DeadLetter, DeadLetters
from mqkit.destinations import Destination, Group, Queue, Topic
from mqkit.errors import (
    BatchError,
    Closed,
    ConfigError,
    Defer,
    DefinitionMismatch,
    Error,
    MessageTooLarge,
    NotFound,
    PayloadError,
    QueueFull,
    Reject,
    ResultTimeout,
    RetryLater,
    SendOutcome,
    TaskFailed,
    Unavailable,
)
from mqkit.message import Message
from mqkit.observer import Observer
from mqkit.outgoing import Outgoing
from mqkit.producer import Producer, Receipt
from mqkit.retry import CircuitBreaker, Retry
from mqkit.schemas import schema, upcaster

__all__ = [
    "App",
    "BatchError",
    "Broker",
    "CircuitBreaker",
    "Closed",
    "Codec",
    "ConfigError",
    "Consumer",
    "DeadLetter",
    "DeadLetters",
    "Defer",
    "DefinitionMismatch",
    "Destination",
    "Error",
    "Group",
    "Limits",
    "Message",
    "MessageTooLarge",
    "NotFound",
    "Observer",
    "Outgoing",
    "PayloadError",
    "Plan",
    "Producer",
    "Queue",
    "QueueFull",
    "Receipt",
    "Reject",
    "ResultTimeout",
    "Retry",
    "RetryLater",
    "SendOutcome",
    "Stats",
    "TaskFailed",
    "Topic",
    "Unavailable",
    "Workers",
    "connect",
    "schema",
    "upcaster",
]

if TYPE_CHECKING:
    from mqkit import aio as aio
    from mqkit import testing as testing
else:

    def __getattr__(name: str) -> ModuleType:
        # On first use, since asyncio alone takes longer to import than the rest of mqkit.
        if name in ("aio", "testing"):
            return import_module(f"mqkit.{name}")
        raise AttributeError(f"module 'mqkit' has no attribute {name!r}")
