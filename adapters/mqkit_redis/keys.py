"""Key and group names. A channel's keys share a hash tag, so that one script can use them all."""

import re

from mqkit.adapter import Channel, Inlet, Place

FORMAT = 1

_HASH_TAG = re.compile(r"[^{]*\{[^}]+\}")


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, turning surrogate escapes back into their bytes."""
    return text.encode(errors="surrogateescape")


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8, turning invalid bytes into surrogate escapes."""
    return data.decode(errors="surrogateescape")


class ChannelKeys:
    """The keys of `channel`: its metadata hash and a stream for each shard."""

    def __init__(self, channel: Channel) -> None:
        if address := channel.address:
            tagged = address if _HASH_TAG.match(address) else f"{{{address}}}"
            self.base = encode_text(f"mqkit:at:{tagged}")
            self.metadata = b"%b:meta:%b" % (self.base, encode_text(channel.name))
            self.streams = [encode_text(address)]
        else:
            self.base = encode_text(f"mqkit:{{{channel.name}}}")
            self.metadata = self.base + b":meta"
            self.streams = (
                _get_shard_keys(self.base, channel.partitions) if channel.ordered else [self.base]
            )


class InletKeys(ChannelKeys):
    """The keys of `inlet`, and the name of its consumer group."""

    def __init__(self, inlet: Inlet) -> None:
        super().__init__(channel := inlet.channel)
        # On another service's stream, the group name also includes the destination's name.
        own_name = inlet.name if channel.address else inlet.group or "queue"
        self.group = encode_text(inlet.address or own_name)
        prefix = b"%b:%b:" % (self.base, self.group)
        retry = prefix + b"retry"
        self.retries = _get_shard_keys(retry, len(self.streams)) if channel.ordered else [retry]
        self.delayed = prefix + b"parked"
        """A stream of the records that are not yet due."""
        self.due = prefix + b"due"
        """A sorted set of the ids in `delayed`, scored by due time."""
        self.wakeup = prefix + b"bell"
        """A stream whose entries wake a blocked consumer to collect retries and releases."""
        self.members = prefix + b"members"
        """A sorted set of the consumers, scored by lease expiry."""
        self.owners = prefix + b"owners"
        """A hash from each shard to the consumer that owns it."""
        self.trials = prefix + b"trials"
        self.dead = encode_text(inlet.dead_letter) if inlet.dead_letter else prefix + b"dead"
        self.groupless_streams = [
            self.delayed,
            self.trials,
            *([] if inlet.dead_letter else [self.dead]),
        ]
        """The streams that `declare` creates without a consumer group."""

    def get_place_stream(self, place: Place) -> bytes:
        """Return the key of the stream that holds the records of `place`."""
        return {Place.RETRY: self.delayed, Place.DEAD: self.dead, Place.TRIALS: self.trials}[place]


def _get_shard_keys(key: bytes, count: int) -> list[bytes]:
    return [b"%b:%d" % (key, shard) for shard in range(count)]
