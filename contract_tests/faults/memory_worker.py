"""The process that the memory check measures: default options and a handler that only counts."""

import time

import mqkit

from .child_context import ChildContext
from .history import Progress


def main() -> None:
    context, handled_count = ChildContext(), 0

    def count_message(_: mqkit.Message[object]) -> None:
        nonlocal handled_count
        handled_count += 1

    with context.connect_broker() as broker:
        broker.consumer("backlog").start(count_message)
        while not context.stopping:
            context.journal.write_event(Progress(handled_count))
            time.sleep(0.1)


if __name__ == "__main__":
    main()
