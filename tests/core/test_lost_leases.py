"""An ordered consumer that loses its leases or its connection to the broker."""

import math
import time

import pytest

import mqkit

ordered_queue = mqkit.Queue("q", ordered=True)


class FlakyAdapter:
    """Records a broker's subscriptions, and fails one receive for each of `pending_errors`."""

    def __init__(self, broker, proxy):
        self.subscriptions, self.pending_errors = [], []
        self.on_deliveries = lambda: None

        def subscribe(adapter, inlet, terms):
            self.subscriptions.append(inner := adapter.subscribe(inlet, terms))
            return proxy(inner, receive=lambda limit, timeout: self._receive_or_fail(inner, limit))

        broker._handle.wrap_adapter(
            lambda adapter: proxy(adapter, subscribe=lambda *args: subscribe(adapter, *args))
        )

    def _receive_or_fail(self, subscription, limit):
        if self.pending_errors:
            raise self.pending_errors.pop()
        if deliveries := subscription.receive(limit, 0.02):
            self.on_deliveries()
        return deliveries


@pytest.fixture
def flaky_adapter(broker, proxy):
    return FlakyAdapter(broker, proxy)


def send_numbers(broker, count, queue=ordered_queue):
    broker.producer(queue).send_batch(mqkit.Outgoing(number, key="k") for number in range(count))


def test_a_late_extension_does_not_revalidate_expired_leases(broker, wait_until_empty):
    handled, cancelled = [], []

    def handle_message(message):
        handled.append(message.payload)
        if len(handled) == 1:
            message._state.leases._valid_until = 0
            cancelled.append(message.cancelled)
            message._state.leases._valid_until = math.inf
            cancelled.append(message.cancelled)

    send_numbers(broker, 3)
    broker.consumer(ordered_queue, prefetch=10).start(handle_message)
    wait_until_empty(broker, ordered_queue)
    assert cancelled == [True, True]
    assert handled == [0, 0, 1, 2]


def test_deliveries_that_arrive_after_their_subscription_was_lost_are_not_run(
    broker, flaky_adapter, wait_until_empty
):
    handled = []
    consumer = broker.consumer(ordered_queue, prefetch=5).start(
        lambda message: handled.append(message.payload)
    )
    flaky_adapter.on_deliveries = consumer._runner._receivers[0].leases.invalidate_all
    send_numbers(broker, 2)
    wait_until_empty(broker, ordered_queue)
    assert handled == [0, 1]


def test_a_failed_receive_does_not_release_a_key_until_its_handler_returns(
    broker, flaky_adapter, wait_until, wait_until_empty
):
    handled = []

    def handle_message(message):
        if message.payload == 0:
            flaky_adapter.pending_errors.append(mqkit.Unavailable("injected failure"))
            wait_until(lambda: not consumer.connected)
            time.sleep(0.3)  # Time for an incorrect early release of the key to occur.
        handled.append((message.payload, message.cancelled))

    consumer = broker.consumer(ordered_queue, concurrency=4).start(handle_message)
    send_numbers(broker, 2)
    wait_until_empty(broker, ordered_queue)
    assert handled == [(0, False), (1, False)]


def test_an_in_place_retry_keeps_its_attempt_and_delay_across_a_reconnect(
    broker, flaky_adapter, wait_until
):
    attempts = []

    def record_and_fail(message):
        attempts.append(message.attempt)
        raise ValueError

    send_numbers(broker, 1)
    consumer = broker.consumer(ordered_queue, retry=mqkit.Retry(delays=[3600])).start(
        record_and_fail
    )
    list_delayed = consumer._runner.in_flight.list_delayed
    wait_until(list_delayed)
    flaky_adapter.pending_errors.append(mqkit.Unavailable("injected failure"))
    (delayed,) = wait_until(lambda: len(flaky_adapter.subscriptions) == 2 and list_delayed())
    assert (attempts, delayed.attempt) == ([1], 2)


def test_a_success_is_recorded_even_if_the_lease_is_lost_and_the_store_fails_once(
    broker, proxy, wait_until_empty
):
    queue = mqkit.Queue("q", ordered=True, dedupe=True)
    pending_errors, handled = [mqkit.Unavailable("injected failure")], []

    def make_flaky_store(store):
        def complete(*args):
            if pending_errors:
                raise pending_errors.pop()
            store.complete(*args)

        return proxy(store, complete=complete)

    def handle_message(message):
        handled.append(message.payload)
        if len(handled) == 1:
            message._state.leases.invalidate_all()

    broker._handle.wrap_adapter(
        lambda adapter: proxy(adapter, store=lambda: make_flaky_store(adapter.store()))
    )
    send_numbers(broker, 1, queue)
    broker.consumer(queue).start(handle_message)
    wait_until_empty(broker, queue)
    assert (handled, pending_errors) == ([0], [])
