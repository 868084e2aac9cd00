"""The tables, the message type and the queue of the transfers check."""

from msgspec import Struct
from sqlalchemy import BigInteger, Column, Connection, Integer, MetaData, String, Table, select

import mqkit
from mqkit.sql import add_tables

ACCOUNT_NUMBERS = range(50)
INITIAL_BALANCE = 1_000_000

metadata = MetaData()
add_tables(metadata)
accounts = Table(
    "accounts",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("cents", BigInteger, nullable=False),
)
transfers = Table(
    "transfers",
    metadata,
    Column("id", String, primary_key=True),
    Column("source", Integer, nullable=False),
    Column("target", Integer, nullable=False),
    Column("cents", BigInteger, nullable=False),
)


class Transfer(Struct):
    id: str
    source: int
    target: int
    cents: int


CREDITS = mqkit.Queue("credits", Transfer, partitions=4)


def add_to_balance(session, account_number: int, cents: int) -> None:
    update = accounts.update().where(accounts.c.number == account_number)
    session.execute(update.values(cents=accounts.c.cents + cents))


def find_balance_errors(connection: Connection) -> dict[int, int]:
    """Return actual minus expected cents, by account number, for each incorrect balance."""
    errors = {
        number: cents - INITIAL_BALANCE for number, cents in connection.execute(select(accounts))
    }
    for transfer in connection.execute(select(transfers)):
        errors[transfer.source] += transfer.cents
        errors[transfer.target] -= transfer.cents
    return {number: cents for number, cents in errors.items() if cents}
