"""The names of a channel's queues and topic."""

from mqkit.adapter import Channel, Inlet, Place, fit, join

_STEM_LENGTH = 80 - len("--trials.fifo")


def get_topic_name(channel: Channel) -> str:
    return fit(channel.name, 250) + _get_suffix(channel.ordered)


def get_queue_name(inlet: Inlet) -> str:
    return fit(inlet.name, _STEM_LENGTH) + _get_suffix(inlet.channel.ordered)


def get_place_name(queue: str, place: Place) -> str:
    """Return the queue name of `place`. A dead-letter queue is FIFO if its source `queue` is."""
    fifo = queue.endswith(".fifo") and place is Place.DEAD
    return join(queue.removesuffix(".fifo"), place.value) + _get_suffix(fifo)


def get_group_name(channel: Channel, queue: str) -> str | None:
    """Return the group that a topic's `queue` serves, or None if its name was shortened."""
    return None if "---" in queue else queue.removesuffix(".fifo").removeprefix(f"{channel.name}--")


def is_group_queue(channel: Channel, queue: str) -> bool:
    """Return whether `declare` could have created `queue` for a group of `channel`."""
    head, shortened, _ = queue.partition("---")
    prefix = f"{channel.name}--"
    return queue.startswith(prefix) or (bool(shortened) and prefix.startswith(head))


def get_existing_queue(inlet: Inlet) -> str | None:
    """Return the address of the inlet's queue, or None if mqkit creates the queue."""
    return inlet.address or (None if inlet.channel.fanout else inlet.channel.address)


def get_resource_name(address: str) -> str:
    """Return the queue or topic name in `address`, which is a URL, an ARN or a name."""
    return address.rpartition("/")[2].rpartition(":")[2]


def _get_suffix(fifo: bool) -> str:
    return ".fifo" if fifo else ""
