"""Creates one test's connections, destinations and consumers, and cleans them up."""

import threading
from contextlib import ExitStack
from dataclasses import asdict

import mqkit

from .recorder import Recorder
from .waiting import TEST_TIMEOUT, wait_until

NO_RETRY = mqkit.Retry(attempts=1)


def make_fast_retry(attempts):
    """Return a retry policy of `attempts` attempts with a constant delay of 0.1 s."""
    return mqkit.Retry(attempts=attempts, delay=0.1, factor=1)


class BrokerHarness:
    """Connects to `url` in `namespace`, with the store URL `store` if the broker has no store.

    `properties` is the test's `user_properties` list. A method's `broker` parameter defaults to
    the harness's own connection.
    """

    def __init__(self, url, namespace, store, properties):
        self.url = url if "timeout=" in url else f"{url}{'&' if '?' in url else '?'}timeout=60"
        self.options = {"namespace": namespace}
        with mqkit.connect(self.url) as broker:
            if not broker.has_store:
                self.options["store"] = store
        self._properties = properties
        self._gates = []
        self._cleanup = ExitStack()
        self._consumers = {}
        self.broker = self.connect_broker()
        self.limits = self.broker.limits("jobs")
        self.lease = max(3.0, self.limits.min_lease)
        """A short lease, in seconds, for the tests that wait for a lease to expire."""

    def close(self):
        for gate in self._gates:
            gate.set()
        self._cleanup.close()

    def connect_broker(self, **options):
        """Open a separate connection. `options` override the harness's connect options."""
        return self._cleanup.enter_context(mqkit.connect(self.url, **self.options | options))

    def create_queue(self, payload_type=None, *, name="jobs", **options):
        return self.delete_after_test(
            mqkit.Queue(name, payload_type, **{"partitions": 2} | options)
        )

    def create_topic(self, payload_type=None, *, name="events", **options):
        return self.delete_after_test(
            mqkit.Topic(name, payload_type, **{"partitions": 2} | options)
        )

    def delete_after_test(self, destination, broker=None):
        """Delete `destination` when the test ends."""
        self._cleanup.callback((broker or self.broker).delete, destination)
        return destination

    def create_gate(self):
        """Return an event that handlers can block on. `close` sets it, to unblock them."""
        self._gates.append(threading.Event())
        return self._gates[-1]

    def report_narrowed(self, reason):
        """Mark the test's rows in the guarantees table as narrowed, with `reason` as the text."""
        self._properties.append(("narrowed", reason))

    def scale_count(self, count):
        """Return `count`, capped at the number of messages that fit in 50 batch requests."""
        return min(count, 50 * self.limits.batch_count)

    def create_producer(self, destination, broker=None):
        return self._cleanup.enter_context((broker or self.broker).producer(destination))

    def send_batch(self, destination, payloads, broker=None):
        with (broker or self.broker).producer(destination) as producer:
            return producer.send_batch(payloads)

    def create_consumer(self, destination, broker=None, **options):
        consumer = (broker or self.broker).consumer(destination, **options)
        self._cleanup.callback(consumer.close)
        self._cleanup.callback(consumer.stop, grace=0)
        return consumer

    def start_consumer(self, destination, handler=None, **options):
        """Start a background consumer with `options`, and return the `Recorder` of `handler`."""
        recorder = Recorder(handler)
        self._consumers[recorder] = self.create_consumer(destination, **options)
        self._consumers[recorder].start(recorder.handle_message)
        return recorder

    def stop_consumers(self, *recorders, grace=TEST_TIMEOUT):
        """Stop the consumer of each recorder, waiting up to `grace` seconds for its handlers."""
        for recorder in recorders:
            self._consumers[recorder].stop(grace=grace)

    def wait_for_dead_letters(self, destination, count=0, group=None):
        """Wait until `group` has at least `count` dead letters, and return them."""
        dead_letters = self.broker.dead_letters(destination, group=group)
        found = []

        def has_reached_count():
            found[:] = dead_letters.list(limit=count + 100)
            return len(found) >= count

        wait_until(has_reached_count, lambda: f"expected {count} dead letters, found {len(found)}")
        return found

    def wait_for_stats(self, destination, group=None, **expected):
        """Wait until the stats equal `expected`. A field that the broker omits is ignored."""
        actual = {}

        def stats_match():
            actual.update(asdict(self.broker.stats(destination, group=group)))
            return all(actual[name] in (None, value) for name, value in expected.items())

        wait_until(stats_match, lambda: f"expected stats {expected}, got {actual}")

    def assert_drained(self, destination, group=None):
        """Assert that a new consumer of `destination` receives only a sentinel message."""
        self.wait_for_stats(destination, group, ready=0, in_flight=0, delayed=0)
        recorder = self.start_consumer(destination, group=group)
        self.send_batch(destination, [mqkit.Outgoing("sentinel", key="sentinel")])
        wait_until(
            lambda: "sentinel" in recorder.succeeded_payloads, "the sentinel was not delivered"
        )
        self.stop_consumers(recorder)
        assert recorder.started_payloads == ["sentinel"], (
            f"unexpected messages: {recorder.started_payloads!r:.500}"
        )
