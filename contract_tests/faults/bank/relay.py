"""A process that sends the outbox's rows to the broker."""

from mqkit.sql import Relay

from ..child_context import ChildContext


def main() -> None:
    context = ChildContext()
    with context.connect_broker() as broker, Relay(broker, context.config["database_url"]):
        context.wait_for_sigterm()


if __name__ == "__main__":
    main()
