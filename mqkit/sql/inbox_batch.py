"""The state of one call of an inbox handler: its transactions, settlements and results."""

import copy
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from mqkit.errors import ConfigError, Defer, Error, Reject, RetryLater, SettleRequest
from mqkit.integration import get_scope_name
from mqkit.message import Message, intercept_settlement, match_results
from mqkit.sql.tables import to_stored_key

_UNSTABLE_KEY_REASON = (
    "the inbox needs a stable key, and the message has no id; "
    "set the consumer option idempotency_key="
)


class InboxBatch:
    """Splits a message, or a batch, into transactions that commit only if no message fails.

    A transaction's writes cannot be attributed to its messages. So if the function retries or
    dead-letters one, the whole transaction rolls back and the others run again without it.
    """

    def __init__(self, argument: Message[Any] | Sequence[Message[Any]]) -> None:
        self._is_batch = isinstance(argument, Sequence)
        messages = argument if isinstance(argument, Sequence) else [argument]
        scopes = {(m.namespace, m.destination, m.group) for m in messages}
        if len(scopes) > 1:
            raise ConfigError("an inbox handler takes a message, or one consumer's batch")
        self.scope = get_scope_name(*scopes.pop()) if scopes else ""
        self._messages = messages
        self._keys = [
            to_stored_key(m.idempotency_key) if m.has_stable_key else None for m in messages
        ]
        self._pending: dict[str, Message[Any]] = {}
        """The first message of each key that has neither committed nor failed."""
        for key, message in zip(self._keys, messages, strict=True):
            if key is None:
                message.dead_letter(_UNSTABLE_KEY_REASON)
            else:
                self._pending.setdefault(key, message)
        self._running_keys: list[str] = []
        self._views: list[Message[Any]] = []
        self._argument: list[Message[Any]] = []
        """The list of `_views` that the function got, and may have reordered."""
        self._settlements: dict[str, SettleRequest | None] = {}
        """The first settle call on each message of the current transaction. None is an ack."""
        self._final_settlements: dict[str, SettleRequest | None] = {}
        self._committed_keys: list[str] = []
        self._restore_payloads: Callable[[], dict[str, Any]] | None = None
        self._restored_payloads: dict[str, Any] = {}
        self._results: dict[str | None, Any] = {}
        self._other_result: Any = None

    def plan_transactions(self) -> Iterator[list[str]]:
        """Yield the keys of each transaction. No message is in more than three."""
        for _ in range(2):
            if self._pending:
                self._reset_payloads()
                yield list(self._pending)
        # The function has failed different messages twice, so the rest run one at a time.
        if self._pending:
            self._reset_payloads()
            yield from ([key] for key in list(self._pending))

    def begin_transaction(self, keys: list[str], new_keys: Collection[str]) -> Any:
        """Return the function's argument, or None if none of `keys` is among `new_keys`."""
        self._running_keys = [key for key in keys if key in new_keys]
        if len(self._running_keys) < len(keys):
            for key in set(keys).difference(new_keys):
                del self._pending[key]
                self._final_settlements[key] = None
        if len(self._running_keys) > 1 and self._restore_payloads is None:
            payloads = {key: self._pending[key].payload for key in self._running_keys}
            self._restore_payloads = _snapshot_payloads(payloads)
        # The function gets views, because its ack must not take effect unless the commit does.
        self._settlements = {}
        record_settlement = self._settlements.setdefault
        views: list[Any] = [
            intercept_settlement(self._pending[key], partial(record_settlement, key))  # type: ignore[arg-type]
            for key in self._running_keys
        ]
        if self._restored_payloads:
            for key, view in zip(self._running_keys, views, strict=True):
                view.payload = self._restored_payloads[key]
        self._views, self._argument = list(views), views
        return None if not views else views if self._is_batch else views[0]

    @property
    def has_failures(self) -> bool:
        """Whether the function failed or deferred a message of the current transaction."""
        return any(self._settlements.values())

    @property
    def is_settled(self) -> bool:
        """Whether the function made a settle call on every message of the current transaction."""
        return len(self._settlements) == len(self._running_keys)

    def end_transaction(self, result: Any) -> None:
        """Record `result` once the transaction has committed or, if `has_failures`, rolled back."""
        keys = self._running_keys
        if self._is_batch and (items := match_results(self._views, self._argument, result)):
            self._results.update(zip(keys, items, strict=True))
        elif self._is_batch and isinstance(result, list | tuple) and len(result) == len(self._keys):
            self._other_result = ()  # Its order is unknown, so it must not pass as their results.
        else:
            self._other_result = result
        if self.has_failures:
            keys = self._record_failures()
        else:
            self._committed_keys += keys
        for key in keys:
            del self._pending[key]

    def get_result(self) -> Any:
        """Return the handler's result. In a batch's list, a skipped message has None."""
        if self._results and self._other_result is None:
            return [self._results.get(key) for key in self._keys]
        return self._other_result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        """Settle the messages whose outcome differs from that of the handler call."""
        settlements = self._final_settlements
        if exc_type is not None:
            self._record_failures()
            settlements.update(dict.fromkeys(self._committed_keys))
        for key, message in zip(self._keys, self._messages, strict=True) if settlements else ():
            if key not in settlements:
                continue
            match settlements[key]:
                case Reject(reason=reason):
                    message.dead_letter(reason)
                case RetryLater(delay=delay):
                    message.retry(delay)
                case Defer(delay=delay):
                    message.defer(delay)
                case None:
                    message.ack()

    def _record_failures(self) -> list[str]:
        failures = {key: error for key, error in self._settlements.items() if error}
        self._final_settlements.update(failures)
        return list(failures)

    def _reset_payloads(self) -> None:
        if self._restore_payloads is not None:
            self._restored_payloads = self._restore_payloads()


def _snapshot_payloads(payloads: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Return a function that returns copies of `payloads` as they are now.

    The handler may modify a payload, and a second run must not see that change.
    """
    # Every batch pays for this, and pickling is much faster than `deepcopy`. The bytes are never
    # stored or received. Payload classes can raise anything from their copy hooks.
    with suppress(Exception):
        return partial(pickle.loads, pickle.dumps(payloads))
    with suppress(Exception):
        return partial(copy.deepcopy, copy.deepcopy(payloads))

    def raise_error() -> dict[str, Any]:
        raise Error("the batch rolled back and cannot run again, as deepcopy fails on its payloads")

    return raise_error
