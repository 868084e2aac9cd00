"""Calls the user's observers, so that an exception in one never affects a message."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import product
from typing import Any

from mqkit._engine.runtime.backoff import log
from mqkit._option_checks import check_not_async
from mqkit.message import Message
from mqkit.observer import Observer


class Observers(Observer):
    """Forwards each event to all observers, and logs the first exception of each."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        for observer, name in product(observers, vars(Observer)):
            check_not_async(getattr(observer, name, None), f"{type(observer).__name__}.{name}")
        self._observers = observers
        self._failed_ids: set[int] = set()

    @property
    def may_add_headers(self) -> bool:
        """Whether any observer overrides `sending`."""
        methods = [getattr(observer, "sending", None) for observer in self._observers]
        return any(getattr(method, "__func__", None) is not Observer.sending for method in methods)

    def sending(self, destination: str) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        for observer in self._observers:
            try:
                headers.update(observer.sending(destination))
            except Exception:
                self._log_failure(observer)
        return headers

    def sent(self, destination: str, count: int) -> None:
        for observer in self._observers:
            try:
                observer.sent(destination, count)
            except Exception:
                self._log_failure(observer)

    def handling(self, messages: Sequence[Message[Any]]) -> _ObserverContexts:
        """Enter the observers' contexts now, and return a context manager that exits them."""
        entered = _ObserverContexts(self._log_failure)
        for observer in self._observers:
            try:
                context = observer.handling(messages)
                context.__enter__()
                entered.contexts.append((observer, context))
            except Exception:
                self._log_failure(observer)
        return entered

    def settled(self, outcome: str, messages: Sequence[Message[Any]]) -> None:
        for observer in self._observers:
            try:
                observer.settled(outcome, messages)
            except Exception:
                self._log_failure(observer)

    def stalled(self, destination: str, group: str | None, reason: str, count: int) -> None:
        for observer in self._observers:
            try:
                observer.stalled(destination, group, reason, count)
            except Exception:
                self._log_failure(observer)

    def _log_failure(self, observer: Observer) -> None:
        if id(observer) not in self._failed_ids:
            self._failed_ids.add(id(observer))
            log.exception("an observer failed; its later failures will not be logged")


class _ObserverContexts:
    """Exits the observers' contexts, which can neither replace nor suppress a handler's error."""

    def __init__(self, log_failure: Callable[[Observer], None]) -> None:
        self._log_failure = log_failure
        self.contexts: list[tuple[Observer, AbstractContextManager[object]]] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: Any, failure: BaseException | None, traceback: Any) -> None:
        for observer, context in reversed(self.contexts):
            try:
                context.__exit__(error_type, failure, traceback)
            except BaseException as error:
                if error is not failure:
                    self._log_failure(observer)
