"""Topic and group names, format version 1. mqkit's names always fit Kafka's limit of 249."""

import re
from collections.abc import Iterable

from mqkit.adapter import DELAY_LADDER, Channel, ConfigError, Inlet, Place, join

RETRY_DELAYS = (0, *DELAY_LADDER)
"""The delay in seconds of each partition of an unordered inlet's retry topic."""

_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")


def get_topic_name(channel: Channel) -> str:
    """Return the main topic of `channel`. Raises `ConfigError` for an invalid address."""
    return _check_topic_name(channel.address) if channel.address else channel.name


def get_group_id(inlet: Inlet) -> str:
    """Return the consumer group id of `inlet`."""
    return inlet.address or inlet.name


def get_place_topic(inlet: Inlet, place: Place) -> str:
    """Return the topic that holds `place` for `inlet`."""
    if place is Place.DEAD and inlet.dead_letter:
        return _check_topic_name(inlet.dead_letter)
    return join(inlet.name, place.value)


def list_owned_places(inlet: Inlet) -> list[Place]:
    """Return the places of `inlet` whose topics mqkit creates and deletes."""
    return [place for place in Place if place is not Place.DEAD or not inlet.dead_letter]


def get_definition_group(channel: Channel) -> str:
    """Return the memberless group whose offset metadata holds the definition of `channel`."""
    return f"{channel.name}.shape"


def get_flags_group(channel: Channel) -> str:
    """Return the memberless group whose offset metadata lists the flags of `channel`."""
    return f"{channel.name}.flags"


def find_groups(topics: Iterable[str], channel: Channel) -> list[str]:
    """Return the groups of `channel` that have a place's topic among `topics`."""
    group = "[A-Za-z](?:[_-]?[A-Za-z0-9])*"
    place = re.compile(f"{channel.name}(?:--({group}))?--(?:{'|'.join(p.value for p in Place)})")
    return sorted({match[1] or "" for match in map(place.fullmatch, topics) if match})


def _check_topic_name(topic: str) -> str:
    if not _TOPIC.fullmatch(topic):
        raise ConfigError(
            f"{topic!r:.300} is not a Kafka topic name: use up to 249 letters, digits, . _ and -"
        )
    return topic
