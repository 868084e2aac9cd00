"""OpenTelemetry spans, following the messaging semantic conventions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, SpanKind, StatusCode, TracerProvider

from mqkit.message import Message
from mqkit.observer import Observer


class Tracing(Observer):
    """A `create` span for each message sent, and a `process` span for each handler call.

    The trace context is stored in the message, so retries and redrives continue the trace.
    """

    def __init__(self, provider: TracerProvider | None = None, *, system: str = "mqkit") -> None:
        """Create spans with `provider`, which defaults to the global one.

        `system` is the spans' `messaging.system`, such as "kafka". It defaults to "mqkit".
        """
        self._tracer = trace.get_tracer("mqkit", tracer_provider=provider)
        self._system = system

    def sending(self, destination: str) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        with self._tracer.start_as_current_span(
            f"create {destination}",
            kind=SpanKind.PRODUCER,
            attributes=self._build_attributes("create", destination),
        ):
            propagate.inject(headers)
        return headers

    @contextmanager
    def handling(self, messages: Sequence[Message[Any]]) -> Iterator[None]:
        first = messages[0]
        sender_contexts = [propagate.extract(message.headers) for message in messages]
        span_contexts = [trace.get_current_span(c).get_span_context() for c in sender_contexts]
        attributes = self._build_attributes("process", first.destination)
        if first.group:
            attributes["messaging.consumer.group.name"] = first.group
        if len(messages) == 1:
            attributes |= {"messaging.message.id": first.id, "mqkit.attempt": first.attempt}
        else:
            attributes["messaging.batch.message_count"] = len(messages)
        # A span has one parent, so a batch only links to its senders' spans.
        token = context.attach(sender_contexts[0] if len(messages) == 1 else context.Context())
        try:
            with self._tracer.start_as_current_span(
                f"process {first.destination}",
                kind=SpanKind.CONSUMER,
                attributes=attributes,
                links=[Link(linked) for linked in span_contexts if linked.is_valid],
                # An exception's text may quote a payload or a password.
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    yield
                except Exception as error:
                    span.set_attribute("error.type", type(error).__qualname__)
                    span.set_status(StatusCode.ERROR)
                    raise
        finally:
            context.detach(token)

    def _build_attributes(self, operation: str, destination: str) -> dict[str, str | int]:
        return {
            "messaging.system": self._system,
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": destination,
        }
