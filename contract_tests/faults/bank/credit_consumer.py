"""A process that credits accounts through the inbox."""

import os
import signal
from itertools import count

from sqlalchemy import create_engine
from sqlalchemy.orm import Session

import mqkit
from mqkit.sql import Inbox

from ..child_context import ChildContext
from ..history import CreditHandled
from ..workload import LEASE
from .tables import CREDITS, Transfer, add_to_balance

# A kill can use up an attempt of any running message, so allow many.
_RETRY = mqkit.Retry(attempts=50, delay=0.2, factor=1)


def main() -> None:
    context, handled_counter = ChildContext(), count(1)
    inbox = Inbox(create_engine(context.config["database_url"]))

    @inbox.handler
    def apply_credit(message: mqkit.Message[Transfer], session: Session) -> None:
        add_to_balance(session, message.payload.target, message.payload.cents)
        if message.attempt == 1 and message.payload.cents % 20 == 0:
            raise ValueError("injected failure between the balance update and its commit")

    def handle_credit(message: mqkit.Message[Transfer]) -> None:
        apply_credit(message)
        context.journal.write_event(CreditHandled(message.id))
        # Crash between the commit and the ack, because random kills may all miss that interval.
        if next(handled_counter) == 5 and context.name in context.config["crash_before_ack"]:
            os.kill(os.getpid(), signal.SIGKILL)

    with context.connect_broker() as broker:
        consumer = broker.consumer(CREDITS, retry=_RETRY, lease=LEASE, concurrency=2).start(
            handle_credit
        )
        context.wait_for_sigterm(consumer)


if __name__ == "__main__":
    main()
