"""Message-loss bugs that tests patch into a worker's adapter, to verify that they are detected.

Each bug loses messages only when a worker crashes.
"""

import threading
from collections.abc import Callable
from importlib.metadata import entry_points

from mqkit.adapter import Adapter, Place, Subscription


def load_adapter_class(url: str) -> type[Adapter]:
    """Return the adapter class registered for the scheme of `url`."""
    return entry_points(group="mqkit.adapters")[url.partition(":")[0]].load()


def inject_ack_before_handle(adapter_class: type[Adapter]) -> None:
    """Ack each delivery as soon as it is received."""

    def patch_subscription(subscription: Subscription) -> None:
        receive, ack = subscription.receive, subscription.ack

        def receive_and_ack(limit, timeout):
            if deliveries := receive(limit, timeout):
                ack(deliveries, confirm=True)
            return deliveries

        subscription.receive = receive_and_ack
        _suppress_lease_errors(subscription)

    _patch_subscriptions(adapter_class, patch_subscription)


def inject_commit_past_unfinished_work(adapter_class: type[Adapter]) -> None:
    """Make each ack also ack all earlier deliveries, including the unfinished ones."""

    def patch_subscription(subscription: Subscription) -> None:
        receive, ack = subscription.receive, subscription.ack
        uncommitted = []

        def receive_and_track(limit, timeout):
            uncommitted.extend(deliveries := receive(limit, timeout))
            return deliveries

        def ack_cumulatively(deliveries, *, confirm=False):
            end_index = max(
                (index + 1 for index, delivery in enumerate(uncommitted) if delivery in deliveries),
                default=0,
            )
            if end_index:
                ack(uncommitted[:end_index], confirm=True)
                del uncommitted[:end_index]
            return {}

        subscription.receive, subscription.ack = receive_and_track, ack_cumulatively
        _suppress_lease_errors(subscription)

    _patch_subscriptions(adapter_class, patch_subscription)


def inject_unconfirmed_retry_copy(adapter_class: type[Adapter]) -> None:
    """Report each retry copy as written immediately, but write it 2 seconds later."""
    put = adapter_class.put

    def put_after_delay(self, inlet, place, records):
        if place is not Place.RETRY:
            return put(self, inlet, place, records)
        threading.Timer(2, put, (self, inlet, place, records)).start()
        return {}

    adapter_class.put = put_after_delay


def _patch_subscriptions(
    adapter_class: type[Adapter], patch_subscription: Callable[[Subscription], None]
) -> None:
    subscribe = adapter_class.subscribe

    def subscribe_and_patch(self, inlet, terms):
        patch_subscription(subscription := subscribe(self, inlet, terms))
        return subscription

    adapter_class.subscribe = subscribe_and_patch


def _suppress_lease_errors(subscription: Subscription) -> None:
    """Make `extend` and `ack` report no errors for deliveries that the bug has already acked."""
    extend, ack = subscription.extend, subscription.ack
    subscription.extend = lambda deliveries: extend([])
    subscription.ack = lambda deliveries, confirm=False: ack(deliveries, confirm=confirm) and {}


BUG_INJECTORS = {
    "ack-before-handle": inject_ack_before_handle,
    "commit-past-unfinished-work": inject_commit_past_unfinished_work,
    "unconfirmed-retry-copy": inject_unconfirmed_retry_copy,
}
