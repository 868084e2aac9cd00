"""Decides the outcome of every message from its cause, and passes it to the settler. No I/O."""

from collections.abc import Iterator
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import (
    SUCCEEDED,
    BatchFailed,
    Blocked,
    Cause,
    Failed,
    HandlerTimeout,
    NotDue,
    Status,
    Undecodable,
)
from mqkit._engine.consume.circuit import Circuit
from mqkit._engine.consume.failure_log import FailureLog
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable
from mqkit._engine.consume.outcomes import (
    DUPLICATE,
    HANDLED,
    RELEASE,
    SKIPPED,
    Outcome,
    OutcomeKind,
)
from mqkit._engine.consume.settler import Settler
from mqkit._engine.consume.stall_log import StallLog, StallReason
from mqkit._engine.records import round_delay_down
from mqkit._engine.runtime.event_loop import TaskExit
from mqkit._wire.envelope import get_identity_attributes
from mqkit._wire.metadata import DeliveryMetadata, NewerVersion, UnhandledType, UnknownSchema
from mqkit.adapter import Place
from mqkit.clock import to_seconds
from mqkit.errors import ConfigError, Defer, Reject, RetryLater
from mqkit.options import ConsumerOptions

_UNKNOWN_TIMEOUT = 3600.0
"""Seconds that an unknown type or version waits for a rolling deploy to finish."""
_EXPIRY_MARGIN = 0.05
_MIN_BROKER_DELAY = 0.05
"""A shorter deferral is not worth a copy in the broker."""


class OutcomePolicy:
    def __init__(
        self,
        bound: BoundDestination,
        options: ConsumerOptions,
        in_flight: InFlightTable,
        failure_log: FailureLog,
        settler: Settler,
        circuit: Circuit | None,
        stall_log: StallLog,
    ) -> None:
        self._bound = bound
        self._clock = bound.handle.adapter.clock
        self._options = options
        self._in_flight = in_flight
        self._failure_log = failure_log
        self._settler = settler
        self._add_to_settler = settler.add_message
        self._circuit = circuit
        self._stall_log = stall_log

    def settle_run(self, message: InFlightMessage, cause: Cause, now: float = 0) -> None:
        """End a run. A handler's settle call overrides `cause`. Only the first call counts.

        A caller that has just read the monotonic clock can pass it as `now`.
        """
        if self._in_flight.finish_run(message, now or monotonic()):
            if cause is SUCCEEDED and message.cause is None and self._circuit is None:
                message.outcome = HANDLED
            else:
                message.outcome = self._decide_and_record(message, message.cause or cause)
            self._add_to_settler(message)

    def settle_batch(self, messages: list[InFlightMessage], cause: Cause) -> None:
        """`settle_run` for the messages of one batch. A failure of several splits them."""
        finished = self._in_flight.finish_batch(messages)
        unsettled = [message for message in finished if not message.cause]
        if isinstance(cause, Failed) and len(messages) > 1 and unsettled:
            cause = self._split_batch(unsettled, cause)
        for message in finished if len(unsettled) < len(finished) else ():
            if message.cause:
                self.settle_messages([message], message.cause)
        self.settle_messages(unsettled, cause)

    def settle_messages(self, messages: list[InFlightMessage], cause: Cause) -> None:
        """Settle messages that the caller owns."""
        is_plain = cause is SUCCEEDED and not self._circuit
        for message in messages:
            message.outcome = HANDLED if is_plain else self._decide_and_record(message, cause)
        self._settler.add_messages(messages)

    def _split_batch(self, messages: list[InFlightMessage], failure: Failed) -> Cause:
        """Return the cause for `messages`, of which any one may have caused `failure`."""
        errors = list(_flatten_exception(failure.error))
        if self._options.at_most_once or all(isinstance(error, Defer) for error in errors):
            return failure
        self._failure_log.log_batch_failure(messages, failure.error)
        # Each further timeout would take `max_runtime`, so those messages go straight to 1.
        is_timeout = isinstance(failure.error, HandlerTimeout)
        return BatchFailed(failure.error, 1 if is_timeout else (len(messages) + 1) // 2)

    def _decide_and_record(self, message: InFlightMessage, cause: Cause) -> Outcome:
        outcome = self._decide_outcome(message, cause)
        if circuit := self._circuit:
            if outcome is HANDLED:
                circuit.record_success(message)
            circuit.end_probe(message)
        return outcome

    def _decide_outcome(self, message: InFlightMessage, cause: Cause) -> Outcome:
        match cause:
            case Status.SUCCEEDED:
                return HANDLED
            case Status.DUPLICATE:
                return DUPLICATE
            case Status.NOT_STARTED if message.is_acked:  # Only a copy can return it.
                metadata = _copy_metadata(message, attempt=1, due=None)
                return Outcome(OutcomeKind.DEFER, replace(metadata, redriven=self._clock.time()))
            case Status.NOT_STARTED | Status.INTERRUPTED:
                return RELEASE
            case Status.EXPIRED:
                last = message.metadata
                text = "ttl expired" + (f"; last error: {last.error}" if last.error else "")
                outcome = self._dead_letter_unrun(message, "expired", text, last.traceback)
                discards = self._options.on_expired == "discard"
                return replace(outcome, kind=OutcomeKind.DISCARD) if discards else outcome
            case Status.CRASHED:
                attempt = message.attempt - 1
                text = f"worker process crashed while handling this message (attempt={attempt})"
                return self._dead_letter_unrun(message, "crashed", text, None)
            case NotDue(due):
                return self._defer_message(message, due)
            case Blocked(due):
                return self._defer_message(message, due, in_place=True)
            case Undecodable(UnknownSchema() as unknown):
                return self._decide_unknown(message, unknown)
            case Undecodable(invalid):
                return self._dead_letter_undecodable(message, "invalid", invalid)
            case BatchFailed():
                return self._decide_split(message, cause)
            case Failed(error):
                return self._decide_failure(message, error)

    def _decide_failure(self, message: InFlightMessage, raised: BaseException) -> Outcome:
        errors = list(_flatten_exception(raised))
        error = errors[0] if len(errors) == 1 else raised
        for each in errors:
            if isinstance(each, Reject):
                reason = self._failure_log.sanitize_text(str(each.reason)) or "rejected"
                return self._dead_letter_run(message, reason, each, raised)
            if isinstance(each, UnknownSchema):
                return self._decide_unknown(message, each)
        try:
            due = self._compute_due_time(message, errors)
        except ConfigError as invalid_delay:
            return self._decide_failure(message, invalid_delay)
        is_timeout = isinstance(error, HandlerTimeout)
        if all(isinstance(each, Defer) for each in errors):
            return self._defer_run(message, due, error)
        if self._in_flight.is_stopping and not message.is_acked and not is_timeout:
            # The stop may have caused the failure, so this attempt is not counted.
            return self._defer_message(message, due) if _requests_delay(errors) else RELEASE
        is_retryable = all(self._is_retryable(each, raised) for each in errors)
        if is_retryable and self._circuit and self._circuit.record_failure(message):
            self._failure_log.log_retry(message, error)
            return self._defer_run(message, due, error)
        if not is_retryable or message.attempt >= self._options.max_attempts:
            reason = "timeout" if is_timeout else "failed"
            return self._dead_letter_run(message, reason, error, raised)
        metadata = _copy_metadata(message, attempt=message.attempt + 1, due=due)
        if message.event.expirytime:  # The dead letter needs them if the TTL ends first.
            metadata = self._add_error(metadata, error, raised)
        self._failure_log.log_retry(message, error)
        in_place = self._must_wait_in_place(message, self._options.retry.in_place)
        return Outcome(OutcomeKind.RETRY, metadata, in_place, error if is_timeout else None)

    def _compute_due_time(self, message: InFlightMessage, errors: list[BaseException]) -> float:
        """Return when to run again. Raises `ConfigError` if an error requests an invalid delay."""
        delays = [
            to_seconds(getattr(error, "delay", None), f"{type(error).__name__} delay")
            for error in errors
            if isinstance(error, Defer)
            or (isinstance(error, RetryLater) and error.delay is not None)
        ]
        delay = max(delays) if delays else self._options.retry.compute_delay(message.attempt)
        if not message.is_acked:  # Waiting past its TTL would only block its key and its result.
            delay = min(delay, max(message.expires_at - monotonic(), 0) + _EXPIRY_MARGIN)
        return self._clock.time() + delay

    def _decide_split(self, message: InFlightMessage, cause: BatchFailed) -> Outcome:
        is_timeout = isinstance(cause.error, HandlerTimeout)
        if _requests_delay(errors := list(_flatten_exception(cause.error))):
            with suppress(ConfigError):  # The message reports an invalid delay once it runs alone.
                outcome = self._defer_run(
                    message, self._compute_due_time(message, errors), errors[0]
                )
                return replace(
                    outcome, metadata=replace(outcome.metadata, batch_limit=cause.batch_limit)
                )
        if self._in_flight.is_stopping and not is_timeout:
            return RELEASE
        metadata = _copy_metadata(message, attempt=message.attempt, due=None)
        metadata = replace(metadata, batch_limit=cause.batch_limit)
        # After a timeout, this process may be unable to run the message, or about to be replaced.
        in_place = self._must_wait_in_place(message, not is_timeout)
        return Outcome(OutcomeKind.DEFER, metadata, in_place, cause.error if is_timeout else None)

    def _defer_run(self, message: InFlightMessage, due: float, error: BaseException) -> Outcome:
        """Defer a message whose handler has run, and raised `error`."""
        outcome = self._defer_message(message, due, in_place=self._options.retry.in_place)
        if message.is_acked and self._bound.destination.dedupe:  # Its key is already recorded.
            return replace(outcome, metadata=replace(outcome.metadata, redriven=self._clock.time()))
        return replace(outcome, error=error) if isinstance(error, HandlerTimeout) else outcome

    def _is_retryable(self, error: BaseException, raised: BaseException) -> bool:
        """`raised` is `error` or its exception group, which `on` and `not_on` may also name."""
        retry = self._options.retry
        if isinstance(error, RetryLater | Defer | HandlerTimeout):
            return True
        is_excluded = isinstance(error, retry.not_on) or isinstance(raised, retry.not_on)
        return not is_excluded and (retry.is_retryable(error) or retry.is_retryable(raised))

    def _decide_unknown(self, message: InFlightMessage, error: UnknownSchema) -> Outcome:
        old, now, on_unknown = message.metadata, self._clock.time(), self._options.on_unknown
        if old.due and old.due > now:
            return self._defer_message(message, old.due)
        if on_unknown == "skip" and not isinstance(error, NewerVersion):
            return SKIPPED
        # On a queue, no other group gets the message, so it waits for a worker with a handler.
        if on_unknown == "wait" and isinstance(error, UnhandledType) and message.origin.group:
            return SKIPPED
        since = old.unknown_since or now
        if on_unknown == "dead_letter" or now - since >= _UNKNOWN_TIMEOUT:
            return self._dead_letter_undecodable(message, "unknown", error)
        # The first delays are short, because a newer worker may already be running.
        due = now + min(max(now - since, 1), 64)
        detail = (
            f"they wait for a newer worker: {self._failure_log.sanitize_text(str(error), 200)!r}"
        )
        self._stall_log.add_messages(StallReason.UNKNOWN_SCHEMA, [message], due - now + 5, detail)
        outcome = self._defer_message(message, due, in_place=self._options.retry.in_place)
        redriven = now if message.is_acked else old.redriven
        metadata = replace(outcome.metadata, unknown_since=since, redriven=redriven)
        return replace(outcome, metadata=metadata)

    def _defer_message(
        self, message: InFlightMessage, due: float, *, in_place: bool = False
    ) -> Outcome:
        """Run the message at `due`, without spending an attempt."""
        is_short = (
            round_delay_down(due - self._clock.time(), self._bound.limits) < _MIN_BROKER_DELAY
        )
        in_place = in_place or (is_short and not self._in_flight.is_stopping)
        metadata = _copy_metadata(message, attempt=message.attempt, due=due)
        return Outcome(OutcomeKind.DEFER, metadata, self._must_wait_in_place(message, in_place))

    def _must_wait_in_place(self, message: InFlightMessage, is_requested: bool) -> bool:
        if message.is_acked:  # It has no lease to wait under.
            return False
        can_copy = Place.RETRY in message.leases.facilities.places
        return is_requested or self._bound.destination.ordered or not can_copy

    def _dead_letter_run(
        self, message: InFlightMessage, reason: str, error: BaseException, raised: BaseException
    ) -> Outcome:
        metadata = _copy_metadata(message, attempt=message.attempt + 1, due=None)
        metadata = replace(metadata, failed=self._clock.time(), reason=reason)
        return Outcome(
            OutcomeKind.DEAD_LETTER, self._add_error(metadata, error, raised), error=error
        )

    def _dead_letter_undecodable(
        self, message: InFlightMessage, reason: str, error: Exception
    ) -> Outcome:
        traceback = error.__cause__ and self._failure_log.format_traceback(error.__cause__)
        text = self._failure_log.sanitize_text(str(error))
        return self._dead_letter_unrun(message, reason, text, traceback or None)

    def _dead_letter_unrun(
        self, message: InFlightMessage, reason: str, error: str, traceback: str | None
    ) -> Outcome:
        metadata = _copy_metadata(message, attempt=message.attempt, due=None)
        now = self._clock.time()
        metadata = replace(metadata, failed=now, reason=reason, error=error, traceback=traceback)
        return Outcome(OutcomeKind.DEAD_LETTER, metadata)

    def _add_error(
        self, metadata: DeliveryMetadata, error: BaseException, raised: BaseException
    ) -> DeliveryMetadata:
        text = self._failure_log.describe_exception(error)
        return replace(metadata, error=text, traceback=self._failure_log.format_traceback(raised))


def _copy_metadata(
    message: InFlightMessage, *, attempt: int, due: float | None
) -> DeliveryMetadata:
    old = message.metadata
    event = old.event or get_identity_attributes(message.event)
    return replace(old, attempt=attempt, due=due, event=event, failed=None, reason=None)


def _requests_delay(errors: list[BaseException]) -> bool:
    return any(isinstance(error, RetryLater | Defer) for error in errors)


def _flatten_exception(error: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions that the handler's code raised, without groups and wrappers."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _flatten_exception(member)
    else:
        yield error.original if isinstance(error, TaskExit) else error
