"""Test handlers and apps with no broker running, and with no waiting."""

from mqkit.testing.broker import TestBroker
from mqkit.testing.clock import VirtualClock
from mqkit.testing.messages import TestMessage, message

__all__ = ["TestBroker", "TestMessage", "VirtualClock", "message"]
