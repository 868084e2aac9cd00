"""The entry point: `connect`, and the `Broker` that it returns."""

import atexit
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any, NoReturn, Self, Unpack
from weakref import WeakSet

from mqkit._engine.adapter_handle import AdapterHandle, create_store_handle
from mqkit._engine.runtime.backoff import log
from mqkit._engine.runtime.fork import check_fork, reset_after_fork
from mqkit._redaction import redact_secrets
from mqkit._typing import with_options_of
from mqkit.adapter import URL, Limits, Plan, Stats, Store
from mqkit.clock import Duration, to_seconds
from mqkit.config import ConnectOptions, Settings
from mqkit.consumer import BaseConsumer, Consumer, stop_all
from mqkit.dead_letters import DeadLetters
from mqkit.destinations import Destination, Group, as_destination
from mqkit.errors import Closed, ConfigError, Error, NotFound
from mqkit.options import ConsumerOptions
from mqkit.producer import Producer
lazy from mqkit._engine.blob_cleanup import delete_all_blobs, prune_blobs
lazy from mqkit._engine.blob_store import BlobStore
lazy from mqkit._engine.bound_destination import BoundDestination
lazy from mqkit._engine.definition import declare_destination
lazy from mqkit._engine.observers import Observers
lazy from mqkit._engine.produce.logging_guard import guard_active_handlers
lazy from mqkit._engine.produce.shared_producer import SharedProducer
lazy from mqkit._engine.results import wait_for_result
lazy from mqkit._engine.runtime.signals import accept_install_requests
lazy from mqkit._engine.runtime.threads import start_thread
lazy from mqkit._engine.runtime.waiters import ThreadWaiter, run_blocking

_open_brokers: set[Broker] = set()


class Broker:
    """Creates and closes producers and consumers. Safe across threads and forks.

    Each `destination` parameter takes a `Queue`, a `Topic`, or the name of a queue.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._handle = AdapterHandle(settings.url, settings.client_options)
        self._handle.adapter  # noqa: B018 - checks the URL's options now
        self._handles = {settings.url: self._handle}
        if settings.store_options and not isinstance(settings.store, str):
            raise ConfigError(
                "store_options needs store= to be a URL; a broker that is its own store takes "
                "client_options"
            )
        self._store = (
            create_store_handle(settings.store, settings.store_options)
            if isinstance(settings.store, str)
            else settings.store
        )
        self._blobs = BlobStore(os.fspath(settings.blobs)) if settings.blobs else None
        self._observers = Observers(settings.observers) if settings.observers else None
        self._shared_producers: dict[str, list[SharedProducer]] = {}
        self._retired_producers: WeakSet[SharedProducer] = WeakSet()
        self._consumers: WeakSet[BaseConsumer[Any]] = WeakSet()
        self._closed = False
        self._reset_process_state()
        reset_after_fork(self)
        accept_install_requests()
        _open_brokers.add(self)

    def _reset_process_state(self) -> None:
        self._lock = threading.Lock()  # Protects _shared_producers and _retired_producers.

    def producer[T = Any](self, destination: Destination[T] | str) -> Producer[T]:
        """Return a producer. Cheap enough to call for each send; the first send declares."""
        return Producer(self._get_shared_producer(destination))

    @with_options_of(ConsumerOptions)
    def consumer[T = Any](
        self, destination: Destination[T] | str, /, **options: Any
    ) -> Consumer[T]:
        """Return a consumer, which declares its group at start. `options`: `ConsumerOptions`."""
        return self._create_consumer(Consumer, destination, options)

    def dead_letters[T = Any](
        self, destination: Destination[T] | str, group: Group | str | None = None
    ) -> DeadLetters[T]:
        """Return the dead letters of a queue, or of the topic's `group`, which is then required."""
        bound = self._bind_destination(destination)
        return DeadLetters(bound, bound.resolve_group(group))

    def declare(self, destination: Destination[Any] | str) -> None:
        """Create a queue, or a topic and its listed groups. With `create=False`, check them."""
        declare_destination(self._bind_destination(destination))

    def plan(self, destination: Destination[Any] | str) -> Plan:
        """Return the resources that `declare` creates and the permissions to use them. No I/O."""
        bound = self._bind_destination(destination)
        plans = [
            bound.handle.adapter.plan(channel, bound.list_defined_inlets(channel))
            for channel in bound.channels
        ]
        return Plan(
            [*dict.fromkeys(resource for plan in plans for resource in plan.resources)],
            [*dict.fromkeys(permission for plan in plans for permission in plan.permissions)],
        )

    def delete(self, destination: Destination[Any] | str) -> None:
        """Delete a destination with its groups, messages, dead letters and blobs, if it exists."""
        bound = self._bind_destination(destination)
        for channel in bound.channels:
            bound.handle.adapter.delete(channel, bound.list_defined_inlets(channel))
        with self._lock:  # A new producer declares it again; existing ones raise NotFound.
            self._retired_producers.update(self._shared_producers.pop(bound.destination.name, ()))
        delete_all_blobs(bound)

    def prune_blobs(
        self,
        destination: Destination[Any] | str,
        *,
        older_than: Duration,
        dry_run: bool = False,
        force: bool = False,
    ) -> int:
        """Delete a destination's blobs that no message needs, and return their count.

        Blobs of dead letters are kept. If any group has a waiting, delayed or in-flight message,
        or the broker cannot count those, all blobs are kept and a warning gives the reason.

        Args:
            destination: The queue or topic.
            older_than: The minimum age of a blob, in seconds or as a `timedelta`. It must exceed
                the longest send timeout, because a blob is written before its message is sent.
            dry_run: Count the blobs without deleting them. False by default.
            force: Assume that no waiting, delayed or in-flight message is as old as `older_than`,
                without checking. False by default.
        """
        bound, min_age = self._bind_destination(destination), to_seconds(older_than, "older_than")
        return prune_blobs(bound, min_age, dry_run=dry_run, force=force)

    def stats(self, destination: Destination[Any] | str, group: Group | str | None = None) -> Stats:
        """Count a queue's or a `group`'s messages. For a topic, the default is all groups."""
        bound = self._bind_destination(destination)
        try:
            if group is None:
                return bound.sum_stats(
                    [i for channel in bound.channels for i in bound.discover_inlets(channel)]
                )
            return bound.sum_stats(bound.list_group_inlets(bound.resolve_group(group)))
        except NotFound as error:
            raise bound.explain_not_found(error) from None

    def result(
        self,
        destination: Destination[Any] | str,
        id: str,
        group: str | None = None,
        *,
        timeout: Duration | None = None,
        type: Any = Any,
    ) -> Any:
        """Wait for the handler's return value for the message `id`, from any process.

        `group`, `timeout` (seconds, none by default) and `type` are as in `Receipt.result`.
        """
        bound = self._bind_destination(destination)
        return run_blocking(wait_for_result(ThreadWaiter(), bound, id, group, timeout, type))

    def limits(self, destination: Destination[Any] | str) -> Limits:
        """Return the broker's limits for `destination`. No I/O."""
        return self._bind_destination(destination).limits

    @property
    def has_store(self) -> bool:
        """Whether `dedupe` and `results` can be used."""
        return self._store is not None or self._handle.store is not None

    @property
    def url(self) -> URL:
        """The main broker's URL. Its string form has no secrets."""
        return self._handle.url

    @property
    def closed(self) -> bool:
        """Whether `close` has run."""
        return self._closed

    def close(self) -> None:
        """Stop consumers gracefully, send buffered messages and disconnect. Also runs at exit."""
        check_fork()
        if any(c._is_in_handler() for c in list(self._consumers)):
            start_thread("close", self.close)  # The handler must return before it can be acked.
            return
        with ExitStack() as stack:
            stack.callback(_open_brokers.discard, self)
            for handle in self._list_handles():
                stack.callback(handle.close)
            stack.callback(self._close_producers)
            stop_all(list(self._consumers))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Broker {self._handle.url}>"

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "a Broker cannot be pickled or copied, because it owns connections and threads; "
            "call mqkit.connect() in the other process"
        )

    def _bind_destination(self, destination: Destination[Any] | str) -> BoundDestination:
        check_fork()
        guard_active_handlers()
        if self._closed:
            raise Closed(f"{self!r} is closed; connect again")
        settings = self._settings
        destination = settings.configure_destination(as_destination(destination))
        url = settings.get_url(destination)
        handle = self._handles.get(url) or self._handles.setdefault(url, AdapterHandle(url))
        store: AdapterHandle | Store = self._store or (handle if handle.store else self._handle)
        namespace, create = settings.namespace, settings.create
        return BoundDestination(
            destination,
            handle,
            store,
            namespace,
            create,
            self._blobs,
            self._observers,
            self.redact,
        )

    def _get_shared_producer(self, destination: Destination[Any] | str) -> SharedProducer:
        """Return the state that producers of `destination` share: batches, buffer and threads."""
        bound = self._bind_destination(destination)
        with self._lock:
            candidates = self._shared_producers.setdefault(bound.destination.name, [])
            for shared in candidates:
                if variant := shared.find_variant(bound):
                    return variant
            candidates.append(shared := SharedProducer(bound))
            return shared

    def _create_consumer[C: BaseConsumer[Any]](
        self,
        consumer_class: Callable[[BoundDestination, ConsumerOptions], C],
        destination: Destination[Any] | str,
        options: Mapping[str, Any],
    ) -> C:
        bound = self._bind_destination(destination)
        consumer = consumer_class(
            bound, self._settings.build_consumer_options(bound.destination.name, options)
        )
        self._consumers.add(consumer)
        return consumer

    def _close_producers(self) -> None:
        self._closed = True
        with ExitStack() as stack:
            for shared in chain(self._retired_producers, *self._shared_producers.values()):
                stack.callback(shared.close)

    def _list_handles(self) -> list[AdapterHandle]:
        return [
            *self._handles.values(),
            *([self._store] if isinstance(self._store, AdapterHandle) else []),
        ]

    def _has_unconfirmed_sends(self) -> bool:
        return any(
            shared.buffer.count
            for candidates in list(self._shared_producers.values())
            for shared in candidates
        )

    def redact(self, text: str) -> str:
        """Return `text` with the broker's and the store's secrets replaced by `***`."""
        return redact_secrets(text, [*handle.url.secrets for handle in self._list_handles()])


def connect(url: str | None = None, **options: Unpack[ConnectOptions]) -> Broker:
    """Return a broker, which connects when it is first used.

    Arguments override the environment, which overrides the config file.

    Args:
        url: The broker's URL. By default `MQKIT_URL`, or the config file's `url`.
        **options: See `ConnectOptions`.
    """
    return Broker(Settings(url, options))


@atexit.register
def _close_all() -> None:
    for broker in list(_open_brokers):
        try:
            broker.close()
        except Error as error:
            log.error("%r did not close cleanly: %s", broker, error)
