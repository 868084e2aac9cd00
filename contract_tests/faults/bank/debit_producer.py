"""A process that debits an account and adds the credit to the outbox in one transaction."""

import random
import time
from itertools import count

from msgspec.structs import asdict
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from mqkit.sql import Outbox

from ..child_context import ChildContext
from .tables import ACCOUNT_NUMBERS, CREDITS, Transfer, add_to_balance, transfers


def main() -> None:
    context = ChildContext()
    rng = random.Random(f"{context.config['seed']}-{context.name}")
    engine, outbox = create_engine(context.config["database_url"]), Outbox()
    for index in count():
        if context.stopping:
            return
        source, target = rng.sample(ACCOUNT_NUMBERS, 2)
        transfer = Transfer(f"{context.name}-{index}", source, target, rng.randint(1, 9999))
        with Session(engine) as session:
            add_to_balance(session, source, -transfer.cents)
            outbox.add(session, CREDITS, transfer)
            session.execute(transfers.insert().values(asdict(transfer)))
            if rng.random() < 0.9:  # The other 10% roll back.
                session.commit()
        time.sleep(1 / context.config["rate"])


if __name__ == "__main__":
    main()
