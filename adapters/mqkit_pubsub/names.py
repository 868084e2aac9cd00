"""The paths of a channel's topics and subscriptions."""

from dataclasses import dataclass

from mqkit.adapter import Channel, Inlet, Place, fit, join


@dataclass(frozen=True)
class Names:
    project: str

    def get_topic(self, channel: Channel) -> str:
        """Return the topic's path, or a subscription's if the channel's address is one."""
        return self._get_path("topics", channel.address or _to_valid_name(channel.name))

    def get_flags_topic(self, channel: Channel) -> str:
        """Return the path of the topic whose labels are the channel's flags."""
        return self._get_path("topics", _to_valid_name(join(channel.name, "flags")))

    def get_subscription(self, inlet: Inlet) -> str:
        return self._get_path(
            "subscriptions", get_existing_subscription(inlet) or _to_valid_name(inlet.name)
        )

    def get_place_topic(self, inlet: Inlet, place: Place) -> str:
        return self._get_path("topics", _to_valid_name(join(inlet.name, place.value)))

    def get_place_subscription(self, inlet: Inlet, place: Place) -> str:
        return self._get_path("subscriptions", _to_valid_name(join(inlet.name, place.value)))

    def get_dead_letter(self, inlet: Inlet) -> str | None:
        """Return the path of `inlet.dead_letter`, which is a topic or a subscription, or None."""
        return self._get_path("topics", inlet.dead_letter) if inlet.dead_letter else None

    def get_group_name(self, channel: Channel, subscription: str) -> str | None:
        """Return the group that `subscription` serves, or None if mqkit did not create it."""
        group = subscription.rpartition("--")[2] if channel.fanout else ""
        own_path = self._get_path("subscriptions", _to_valid_name(join(channel.name, group)))
        return group if subscription == own_path else None

    def _get_path(self, kind: str, name: str) -> str:
        return name if name.startswith("projects/") else f"projects/{self.project}/{kind}/{name}"


def is_subscription(address: str | None) -> bool:
    return address is not None and "/subscriptions/" in address


def get_existing_subscription(inlet: Inlet) -> str | None:
    """Return the address of the inlet's subscription, or None if mqkit creates it."""
    address = inlet.channel.address
    return inlet.address or (address if is_subscription(address) else None)


def _to_valid_name(name: str) -> str:
    # No mqkit name contains a dot, so the prefix cannot cause a collision.
    return fit(f"mq.{name}" if len(name) < 3 or name.lower().startswith("goog") else name, 255)
