"""The RabbitMQ adapter: quorum queues, an exchange per topic, and shared delay queues."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from mqkit.adapter import (
    DELAY_LADDER,
    URL,
    Adapter,
    Browser,
    Channel,
    EmptyBrowser,
    Facilities,
    Failures,
    Inlet,
    Limits,
    MessageTooLarge,
    Place,
    Plan,
    Record,
    Stats,
    Subscription,
    Terms,
)
from mqkit_rabbitmq import topology
from mqkit_rabbitmq.admin import Admin
from mqkit_rabbitmq.bindings import check_bindings
from mqkit_rabbitmq.browser import QueueBrowser
from mqkit_rabbitmq.connection import Connection, SendConnection, SharedConnection
from mqkit_rabbitmq.connector import Connector
from mqkit_rabbitmq.copies import Copy
from mqkit_rabbitmq.publisher import Publication, Publisher
from mqkit_rabbitmq.subscription import QueueSubscription, ShardedSubscription
from mqkit_rabbitmq.wire import encode_properties, limit_header_size


class RabbitMQAdapter(Adapter):
    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        super().__init__(url, timeout, client_options)
        self._connector = Connector(url, timeout, client_options)
        self._publisher = Publisher(
            SharedConnection(
                url, partial(self._connector.open_connection, connection_type=SendConnection)
            )
        )
        self._control = SharedConnection(url, self._connector.open_connection)

    def limits(self, channel: Channel) -> Limits:
        topology.check_addresses(channel)
        options = self._connector.options
        return Limits(
            max_bytes=options.max_message_size,
            parallel_sends=4,
            delay_steps=DELAY_LADDER,
            max_hold=options.ack_timeout if channel.address else topology.MAX_HOLD,
            min_lease=2.0,
        )

    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        resources = topology.list_resources(channel, inlets)
        return Plan(
            [(type(resource).__name__.lower(), resource.name) for resource in resources],
            topology.list_permissions(channel, inlets),
        )

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        resources = topology.list_resources(channel, inlets)
        with self._open_admin() as admin:
            if channel.address:
                admin.require_channel(channel)
            for inlet in inlets:
                for queue in filter(None, (inlet.address, inlet.dead_letter)):
                    admin.get_depth(queue)
                if channel.fanout and not inlet.address:
                    self._check_bindings(admin, inlet)
            for resource in resources:
                admin.create_resource(channel, resource)

    def groups(self, channel: Channel) -> list[str] | None:
        with self._open_admin() as admin:
            admin.require_channel(channel)
        return None if channel.fanout else [""]

    def inspect(self, inlet: Inlet) -> Facilities:
        topology.check_addresses(inlet.channel, [inlet])
        with self._open_admin() as admin:
            admin.count_ready(inlet)
            return Facilities(frozenset(place for place in Place if admin.has_place(inlet, place)))

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        with self._open_admin() as admin:
            for resource in reversed(topology.list_resources(channel, inlets, shared=False)):
                admin.delete(resource)

    def stats(self, inlet: Inlet) -> Stats:
        with self._open_admin() as admin:
            ready = admin.count_ready(inlet)
            return Stats(ready, None, None, admin.count_dead(inlet))

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        route, keyed = topology.create_channel_router(channel), channel.ordered

        def create_publication(record: Record) -> Publication:
            if not isinstance(record.native, bytes):
                return (*route(record), record.body, encode_properties(record, keyed=keyed))
            copy = Copy(record, self._connector.username)  # Moved from another RabbitMQ.
            limit_header_size(copy.fields, truncate=False)
            return (*route(record), record.body, copy.encode_properties(keyed=keyed))

        return self._publish_records(channel, create_publication, records, timeout)

    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        route, keyed = topology.create_place_router(inlet, place), inlet.channel.ordered
        is_dead = place is Place.DEAD  # If refused, the original would be redelivered for ever.
        has_exchange = cache(self._has_exchange)

        def create_publication(record: Record) -> Publication:
            exchange, key = route(record)
            if not isinstance(record.native, bytes):
                properties = encode_properties(record, keyed=keyed, truncate=is_dead)
                return exchange, key, record.body, properties
            copy, is_delayed = Copy(record, self._connector.username), bool(exchange)
            if is_dead or is_delayed:
                copy.suspend_expiration()
            if is_delayed:
                copy.suspend_death_history()
            if is_delayed and copy.has_high_priority:
                priority_exchange = topology.get_delay_exchange(record.delay, high_priority=True)
                if topology.has_address(inlet) and has_exchange(priority_exchange):
                    exchange = priority_exchange
                else:
                    copy.suspend_priority()
            limit_header_size(copy.fields, truncate=is_dead)
            return exchange, key, record.body, copy.encode_properties(keyed=keyed)

        return self._publish_records(inlet.channel, create_publication, records, self.timeout)

    def browse(self, inlet: Inlet, place: Place) -> Browser:
        if place is Place.RETRY:
            return EmptyBrowser()
        queue = topology.get_place_name(inlet, place)
        lock = topology.get_lock_queue(inlet, place)
        with self._open_connection() as connection:
            publisher = self._publisher if queue == inlet.dead_letter else None
            return QueueBrowser(connection, queue, lock, publisher, self._connector.username)

    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        with self._open_admin() as admin:
            admin.count_ready(inlet)
        with self._open_connection(terms.lease) as connection:
            if not inlet.channel.ordered:
                return QueueSubscription(connection, inlet, terms)
            with self._open_connection(terms.lease) as membership_connection:
                return ShardedSubscription(connection, membership_connection, inlet, terms)

    def has_flag(self, channel: Channel, flag: str) -> bool:
        return not channel.address and self._has_exchange(topology.get_flag_exchange(channel, flag))

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        if not channel.address:
            with self._open_admin() as admin:
                admin.set_flag(channel, flag, value)

    def close(self) -> None:
        self._publisher.close()
        self._control.close()

    def _has_exchange(self, name: str) -> bool:
        with self._open_admin() as admin:
            return admin.has_exchange(name)

    def _check_bindings(self, admin: Admin, inlet: Inlet) -> None:
        if inlet.channel.address:
            admin.create_resource(inlet.channel, topology.create_bindings_queue(inlet))
        elif not admin.has_queue(topology.get_bindings_queue(inlet)):
            return
        is_new = not admin.has_queue(topology.get_queues(inlet)[0])
        check_bindings(
            self._control.get_connection(self.timeout), self._publisher, inlet, is_new=is_new
        )

    def _publish_records(
        self,
        channel: Channel,
        create_publication: Callable[[Record], Publication],
        records: Sequence[Record],
        timeout: float,
    ) -> Failures:
        keyed = channel.ordered
        failures: Failures = {}
        refused_keys: dict[str | None, MessageTooLarge] = {}
        publications: list[Publication] = []
        for index, record in enumerate(records):
            try:
                publication = create_publication(record)
            except MessageTooLarge as error:
                failures[index] = refused_keys[record.key] = error
                continue
            if refused_keys and keyed and record.key in refused_keys:
                failures[index] = MessageTooLarge(
                    f"an earlier message of this key was refused: {refused_keys[record.key]}"
                )
            else:
                publications.append(publication)
        if publications and (refused := self._publisher.publish_batch(publications, timeout)):
            indexes = [index for index in range(len(records)) if index not in failures]
            failures.update((indexes[n], error) for n, error in refused.items())
        return failures

    @contextmanager
    def _open_admin(self) -> Iterator[Admin]:
        admin = Admin(self._control.get_connection(self.timeout))
        try:
            yield admin
        finally:
            admin.close()

    @contextmanager
    def _open_connection(self, idle_timeout: float | None = None) -> Iterator[Connection]:
        """Open a connection that the block's result will own. Close it if the block raises."""
        with ExitStack() as on_error:
            connection = self._connector.open_connection(self.timeout, idle_timeout)
            on_error.callback(connection.close)
            yield connection
            on_error.pop_all()
