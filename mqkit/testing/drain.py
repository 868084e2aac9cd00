"""What `TestBroker.drain` needs to know about running consumers."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from mqkit._engine.consume.causes import Blocked
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.runner import ConsumerRunner
from mqkit._wire.metadata import UnknownSchema, decode_metadata
from mqkit.adapter import Place
from mqkit.errors import Defer, Reject, RetryLater
from mqkit.message import Message
from mqkit.observer import Observer

_CONTROL_FLOW = (Defer, Reject, RetryLater, UnknownSchema)


class ErrorRecorder(Observer):
    """Records the exceptions that a test must see. If `hostile`, reruns each first success."""

    def __init__(self, *, hostile: bool) -> None:
        self._hostile = hostile
        self._rerun: set[tuple[str, str | None, str]] = set()
        self._last_errors: dict[Message[Any], BaseException] = {}
        self.assertion_errors: list[BaseException] = []
        self.dead_letter_errors: list[BaseException] = []
        self.settle_count = 0

    @contextmanager
    def handling(self, messages: Sequence[Message[Any]]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            group = BaseExceptionGroup("", [error])
            if group.split(_CONTROL_FLOW)[1]:
                self._last_errors.update(dict.fromkeys(messages, error))
            # A successful retry must not hide a failed assertion.
            if group.subgroup(AssertionError) or not isinstance(error, Exception):
                self.assertion_errors.append(error)
            raise
        for message in messages if self._hostile else ():
            self._rerun_once(message)

    def settled(self, outcome: str, messages: Sequence[Message[Any]]) -> None:
        self.settle_count += 1
        for message in messages:
            error = self._last_errors.pop(message, None)
            if error and outcome == "dead_lettered":
                self.dead_letter_errors.append(error)

    def _rerun_once(self, message: Message[Any]) -> None:
        """Simulate a crash between the handler's return and the ack."""
        identity, state = (message.destination, message.group, message.id), message._state
        if (
            isinstance(state, InFlightMessage)
            and not state.is_acked
            and identity not in self._rerun
        ):
            self._rerun.add(identity)
            state.cause = Blocked(0)


def is_drained(runner: ConsumerRunner) -> bool:
    """Whether every remaining message of a consumer waits for a future due time."""
    bound, in_flight = runner.bound, runner.in_flight
    stats, blocked_count = bound.sum_stats(runner.inlets), in_flight.blocked_count
    now = bound.handle.adapter.clock.time()
    if any((message.metadata.due or 0) <= now for message in in_flight.list_delayed()):
        return False
    if runner.is_waiting_for_probe:
        return True
    return not stats.ready and stats.in_flight == blocked_count and runner.is_idle


def iterate_due_times(runner: ConsumerRunner) -> Iterator[float]:
    yield from (message.metadata.due or 0 for message in runner.in_flight.list_delayed())
    if runner.circuit and runner.is_waiting_for_probe:
        yield runner.circuit.next_probe_at
    for inlet in runner.inlets:
        with closing(runner.bound.handle.adapter.browse(inlet, Place.RETRY)) as browser:
            while batch := browser.read(1000):
                yield from (decode_metadata(each.note, each.body).due or 0 for each in batch)
