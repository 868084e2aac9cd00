"""Formats and logs handler failures, with secrets redacted and with a bounded size."""

import logging
import traceback
from collections.abc import Callable

from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.log_limiter import LogLimiter
from mqkit._engine.consume.outcomes import OutcomeKind
from mqkit._engine.runtime.backoff import log
from mqkit.errors import Reject, RetryLater

_MAX_TEXT_LENGTH = 4096
_MAX_TRACEBACK_LENGTH = 16_384
_MAX_SECRET_LENGTH = 8192
_MAX_FRAMES = 30
_MAX_ID_LENGTH = 512
_CONTROL_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


class FailureLog:
    def __init__(self, destination: str, redact: Callable[[str], str]) -> None:
        """`destination` is the destination's description, such as `queue "emails"`."""
        self._destination = destination
        self._redact = redact
        self.limiter = LogLimiter(destination)

    def sanitize_text(self, text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
        """Redact secrets, remove the middle of a long text, and escape lone surrogates."""
        # The first cut bounds the cost of redaction. The second removes a secret that it split.
        text = self._redact(_remove_middle(text, max_length + 2 * _MAX_SECRET_LENGTH))
        return _remove_middle(text, max_length).encode(errors="backslashreplace").decode()

    def describe_exception(self, error: BaseException) -> str:
        name, text = type(error).__name__, _get_exception_text(error)
        return self.sanitize_text(f"{name}: {text}" if text else name)

    def format_traceback(self, error: BaseException) -> str | None:
        if error.__traceback__ is None:
            return None
        return self.sanitize_text(_format_exception(error), _MAX_TRACEBACK_LENGTH)

    def log_retry(self, message: InFlightMessage, error: BaseException) -> None:
        level = logging.INFO if isinstance(error, RetryLater) else logging.WARNING
        if self._should_log(level, message, "will be retried", error):
            template = "message %r from %s failed on attempt %d and will be retried: %r"
            self._emit_record(
                level, template, message, message.attempt, self.describe_exception(error)
            )

    def log_batch_failure(self, messages: list[InFlightMessage], error: BaseException) -> None:
        level = logging.INFO if isinstance(error, RetryLater | Reject) else logging.WARNING
        if self._should_log(level, messages[0], "began batches that were split", error):
            template = "the batch of message %r from %s failed, and its %d messages are split: %r"
            text = self.describe_exception(error)
            self._emit_record(level, template, messages[0], len(messages), text)

    def log_dead_letter(self, message: InFlightMessage) -> None:
        """Log at ERROR if the handler failed or crashed, a discard at INFO, the rest at WARNING."""
        assert message.outcome is not None
        metadata, error = message.outcome.metadata, message.outcome.error
        error = None if isinstance(error, Reject) else error
        level = logging.ERROR if error or metadata.reason == "crashed" else logging.WARNING
        action = "dead-lettered"
        if message.outcome.kind is OutcomeKind.DISCARD:
            level, action = logging.INFO, "discarded"
        if self._should_log(level, message, f"were {action} as {metadata.reason!r}", error):
            template = f"message %r from %s was {action} as %r: %r"
            self._emit_record(
                level, template, message, metadata.reason, metadata.error, error=error
            )

    def _should_log(
        self, level: int, message: InFlightMessage, event: str, error: BaseException | None
    ) -> bool:
        """Errors of one class from one line are one kind, because their texts often hold ids."""
        if not log.isEnabledFor(level):
            return False
        frames = list(traceback.walk_tb(error.__traceback__)) if error is not None else []
        location = [(frame.f_code, line) for frame, line in frames[-1:]]
        description = event if error is None else f"{event} after {type(error).__name__}"
        message_id = message.event.id[:_MAX_ID_LENGTH]
        return self.limiter.allow_record((description, *location), level, description, message_id)

    def _emit_record(
        self,
        level: int,
        template: str,
        message: InFlightMessage,
        *arguments: object,
        error: BaseException | None = None,
    ) -> None:
        message_id = message.event.id[:_MAX_ID_LENGTH]
        fields = {
            "message_id": message_id,
            "destination": message.origin.destination,
            "group": message.origin.group,
            "attempt": message.attempt,
        }
        arguments = (message_id, self._destination, *arguments)
        record = log.makeRecord(
            log.name, level, __file__, 0, template, arguments, None, None, fields
        )
        if error is not None and error.__traceback__ is not None:
            raw_text = _format_exception(error)
            text = self.sanitize_text(raw_text, _MAX_TRACEBACK_LENGTH).translate(_CONTROL_ESCAPES)
            if text != raw_text:
                error = self._create_sanitized_copy(error)
            record.exc_info = (type(error), error, error.__traceback__)
            record.exc_text = text.rstrip("\n")  # Formatters print this in place of `exc_info`.
        log.handle(record)

    def _create_sanitized_copy(self, error: BaseException) -> BaseException:
        """For error trackers: an exception with the same class name and stack, and no chain."""
        cls = type(error)
        attributes = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        text = self.sanitize_text(_get_exception_text(error)).translate(_CONTROL_ESCAPES)
        copy: BaseException = type(cls.__name__, (Exception,), attributes)(text)
        return copy.with_traceback(error.__traceback__)


def _remove_middle(text: str, max_length: int) -> str:
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}...{text[-half:]}"


def _get_exception_text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(str() of the exception failed)"


def _format_exception(error: BaseException) -> str:
    return "".join(traceback.format_exception(error, limit=-_MAX_FRAMES))
