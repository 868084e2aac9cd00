"""Declares a consumer's resources, and refuses a configuration that cannot work."""

import threading
from contextlib import suppress

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.definition import check_dedupe, check_priorities
from mqkit.adapter import Facilities, Inlet, Place
from mqkit.destinations import Group
from mqkit.errors import ConfigError, NotFound, Unavailable
from mqkit.options import ConsumerOptions

_PROBE_KEY = "mqkit-probe"


class StartupChecks:
    def __init__(
        self,
        bound: BoundDestination,
        group: Group | None,
        options: ConsumerOptions,
        *,
        checks_dedupe: bool,
    ) -> None:
        self._bound = bound
        self._group = group
        self._attempts = options.max_attempts
        self._checks_dedupe = checks_dedupe
        self._lock = threading.Lock()  # Each priority has a receiver, and one checks for all.
        self._has_passed = False

    def prepare_inlet(self, inlet: Inlet) -> Facilities:
        """Declare and inspect `inlet`. The first call also checks the destination and the store."""
        bound = self._bound
        with self._lock:
            if self._has_passed:
                self._declare_inlet(inlet)  # It may have been deleted since.
            else:
                self._check_store()
                check_priorities(bound)
                for each in reversed(
                    bound.list_group_inlets(self._group)
                ):  # See `check_priorities`.
                    self._declare_inlet(each)
                if self._checks_dedupe:
                    check_dedupe(bound)
                self._has_passed = True
        try:
            facilities = bound.handle.adapter.inspect(inlet)
        except NotFound as error:
            raise bound.explain_not_found(error) from None
        self._check_facilities(facilities)
        return facilities

    def _declare_inlet(self, inlet: Inlet) -> None:
        bound = self._bound
        if bound.create:
            others = [
                other
                for other in bound.list_defined_inlets(inlet.channel)
                if other.group != inlet.group
            ]
            bound.handle.adapter.declare(inlet.channel, [inlet, *others])

    def _check_store(self) -> None:
        """A refused login or certificate is an error. An unreachable store is retried later."""
        bound, scope = self._bound, self._bound.get_store_scope(self._group)
        with suppress(Unavailable):
            if bound.destination.dedupe:  # No consumer has this owner id, so nothing changes.
                bound.require_store("dedupe").release(scope, [_PROBE_KEY], _PROBE_KEY)
            if bound.destination.results:
                bound.require_store("results").get_result(scope, _PROBE_KEY)

    def _check_facilities(self, facilities: Facilities) -> None:
        destination, limit = self._bound.destination, facilities.delivery_limit
        if Place.DEAD not in facilities.places:
            raise NotFound(
                f"{destination} has no dead-letter queue and create=False; run "
                '"mqkit declare", or name an existing one with dead_letter='
            )
        if limit is not None and limit < self._attempts:
            raise ConfigError(
                f"the broker removes a message from {destination} after {limit} deliveries, but "
                f"the retry policy has {self._attempts} attempts; raise the broker's limit, or "
                f"use Retry(attempts={limit})"
            )
