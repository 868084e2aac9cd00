"""Creation, lookup and deletion of exchanges and queues."""

from contextlib import suppress
from typing import Any

from pika.channel import Channel as AMQPChannel

from mqkit.adapter import Channel, Inlet, NotFound, Place, create_mismatch_error
from mqkit_rabbitmq import topology
from mqkit_rabbitmq.connection import Connection
from mqkit_rabbitmq.errors import Conflict, Forbidden
from mqkit_rabbitmq.topology import Binding, Exchange, Queue, Resource


class Admin:
    """One thread's requests. They have their own AMQP channel, because each error closes it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel: AMQPChannel | None = None

    def create_resource(self, channel: Channel, resource: Resource) -> None:
        try:
            match resource:
                case Exchange(name, kind, arguments, auto_delete):
                    options = {"auto_delete": auto_delete, "arguments": arguments}
                    self._send_request("exchange_declare", name, kind, durable=True, **options)
                case Queue(name, arguments):
                    self._send_request("queue_declare", name, durable=True, arguments=arguments)
                case Binding(exchange, queue, key):
                    self._send_request("queue_bind", queue, exchange, key)
        except Conflict as error:
            kind = type(resource).__name__.lower()
            mismatch = create_mismatch_error(
                channel, f"{kind} {resource.name!r} with other settings ({error})"
            )
            mismatch.add_note("If another service owns it, give its name as address=.")
            raise mismatch from None

    def delete(self, resource: Resource) -> None:
        # A binding is deleted with its queue or exchange.
        match resource:
            case Exchange():
                self._send_request("exchange_delete", resource.name)
            case Queue():
                self._send_request("queue_delete", resource.name)

    def require_channel(self, channel: Channel) -> None:
        """Raise `NotFound` unless the exchange or queues that `channel` sends to exist."""
        if channel.fanout:
            self._send_request("exchange_declare", topology.get_exchange(channel), passive=True)
        else:
            self.count_ready(Inlet(channel))

    def has_place(self, inlet: Inlet, place: Place) -> bool:
        name = topology.get_place_name(inlet, place)
        if place is Place.RETRY:
            return inlet.channel.ordered or self.has_exchange(name)
        return self.has_queue(name)

    def has_exchange(self, name: str) -> bool:
        """Return whether the exchange exists and the user's permissions show it."""
        with suppress(NotFound, Forbidden):
            self._send_request("exchange_declare", name, passive=True)
            return True
        return False

    def has_queue(self, name: str) -> bool:
        """Return whether the queue exists and the user's permissions show it."""
        with suppress(NotFound, Forbidden):
            self.get_depth(name)
            return True
        return False

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        exchange = topology.get_flag_exchange(channel, flag)
        with suppress(NotFound, Forbidden):
            if value:
                self._send_request("exchange_declare", channel.name, passive=True)
                self.create_resource(channel, Exchange(exchange, auto_delete=True))
                # Deleting the channel's exchange removes this binding, and so the flag exchange.
                with suppress(NotFound, Forbidden):
                    self._send_request("exchange_bind", channel.name, exchange)
                    return
            self._send_request("exchange_delete", exchange)

    def count_ready(self, inlet: Inlet) -> int:
        return sum(map(self.get_depth, topology.get_queues(inlet)))

    def count_dead(self, inlet: Inlet) -> int | None:
        try:
            return self.get_depth(topology.get_place_name(inlet, Place.DEAD))
        except NotFound, Forbidden:
            return None

    def get_depth(self, queue: str) -> int:
        """Return the number of ready messages in `queue`, or raise `NotFound`."""
        return int(self._send_request("queue_declare", queue, passive=True).message_count)

    def close(self) -> None:
        if self._channel:
            self._connection.close_channel(self._channel)

    def _send_request(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if not self._channel or not self._channel.is_open:
            self._channel = self._connection.open_channel()
        return self._connection.send_request(self._channel, method, *args, **kwargs)
