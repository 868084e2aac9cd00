"""Helpers shared by the adapter tests."""

import os
import re
from contextlib import contextmanager
from secrets import token_hex

import pytest

from contract_tests.brokers import LOOPBACK_GUARDS
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import URL, Channel, Facilities, Inlet, Terms


@contextmanager
def get_or_start_broker(pattern, server):
    """Yield the URL of the shared broker that matches `pattern`, or else of a new `server`."""
    urls = os.environ.get("MQKIT_TEST_URLS", "").split()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_GUARDS.items():
            patch.setenv(name, value)
        if shared := [url for url in urls if re.match(pattern, url)]:
            yield shared[0]
        else:
            with server() as started:
                yield started.url


class AdapterHarness:
    """Creates adapters, channels and subscriptions, and registers their removal on `cleanup`."""

    adapter_type: type
    prefetch = 1
    lease = 600

    def __init__(self, url, cleanup):
        self.url = url
        self._cleanup = cleanup
        self.adapter = self.create_adapter()

    def create_adapter(self, url=None, timeout=60, **client_options):
        """Return a new adapter for `url`, by default the harness's. `timeout` is in seconds."""
        parsed = URL.parse(url or self.url, client_options)
        adapter = self.adapter_type(parsed, timeout, client_options)
        self._cleanup.callback(adapter.close)
        return adapter

    def declare(self, group="", adapter=None, name=None, **options):
        """Declare a channel with `options` and return its inlet. A `group` makes it a topic."""
        channel = Channel(name or f"test-{token_hex(5)}", **{"fanout": bool(group)} | options)
        inlet = Inlet(channel, group)
        self.register_deletion(inlet)
        (adapter or self.adapter).declare(channel, [inlet])
        return inlet

    def register_deletion(self, inlet):
        """Delete the channel of `inlet` after the test."""
        self._cleanup.callback(self.adapter.delete, inlet.channel, [inlet])

    def get_facilities(self, adapter, inlet):
        """Return the `Facilities` that `subscribe` passes for `inlet`."""
        return Facilities()

    def subscribe(self, inlet, prefetch=None, *, adapter=None, lease=None, recall=None):
        """Subscribe to `inlet`. `prefetch` and `lease` (seconds) default to the class's values."""
        adapter = adapter or self.adapter
        terms = Terms(lease or self.lease, 600, self.get_facilities(adapter, inlet), recall)
        subscription = adapter.subscribe(inlet, terms)
        self._cleanup.callback(subscription.close)
        subscription.resize(prefetch or self.prefetch)
        return subscription

    def receive_deliveries(self, subscription, count):
        """Wait for exactly `count` deliveries from `subscription`, and return them."""
        deliveries = []

        def receive_available():
            while len(deliveries) < count and (
                more := subscription.receive(count - len(deliveries), 0.5)
            ):
                deliveries.extend(more)
            return len(deliveries) == count

        wait_until(
            receive_available, lambda: f"waited for {count} deliveries, but got {len(deliveries)}"
        )
        return deliveries


def receive(broker, destination, count=1, **options):
    """Receive and ack `count` messages."""
    messages = []
    with broker.consumer(destination, **options) as consumer:
        while len(messages) < count:
            more = consumer.receive(count - len(messages), timeout=TEST_TIMEOUT)
            assert more, f"waited for {count} messages, but got {len(messages)}"
            for message in more:
                message.ack()
            messages += more
    return messages


def receive_one(broker, destination, **options):
    """Receive and ack one message."""
    [message] = receive(broker, destination, **options)
    return message
