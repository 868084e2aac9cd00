"""Applies each account's payments in order and exactly once. As a script, it sends samples."""

import os
from dataclasses import dataclass

from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import mqkit
from mqkit.sql import Inbox, add_tables


@mqkit.schema("payment.deposit")
@dataclass
class Deposit:
    account: str
    cents: int


@mqkit.schema("payment.withdrawal")
@dataclass
class Withdrawal:
    account: str
    cents: int


payments = mqkit.Queue("payments", Deposit | Withdrawal, ordered=True)


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"

    name: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]


add_tables(Base.metadata)
engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///bank.db"))
inbox = Inbox(engine)
app = mqkit.App()


# One account's payments run one at a time, so these need no row locks. The inbox records each
# message's id in the transaction that changes the balance, so a duplicate has no effect.
@app.handler(payments, concurrency=4)
@inbox.handler
def apply_deposit(message: mqkit.Message[Deposit], session: Session) -> None:
    payment = message.payload
    account = session.get(Account, payment.account) or Account(name=payment.account, cents=0)
    account.cents += payment.cents
    session.add(account)
    print(f"{account.name} +{payment.cents} = {account.cents}")


@app.handler(payments)
@inbox.handler
def apply_withdrawal(message: mqkit.Message[Withdrawal], session: Session) -> None:
    payment = message.payload
    account = session.get(Account, payment.account)
    if account is None or account.cents < payment.cents:
        raise mqkit.Reject("insufficient funds")
    account.cents -= payment.cents
    print(f"{account.name} -{payment.cents} = {account.cents}")


def main() -> None:
    Base.metadata.create_all(engine)
    with mqkit.connect() as broker:
        producer = broker.producer(payments)
        producer.send(Deposit("ada", 1000), key="ada", id="p1")
        producer.send(Deposit("ada", 1000), key="ada", id="p1")  # A duplicate send.
        producer.send(Deposit("bo", 500), key="bo", id="p2")
        producer.send(Withdrawal("ada", 700), key="ada", id="p3")
        producer.send(Withdrawal("ada", 700), key="ada", id="p4")  # Exceeds the balance.
        producer.send(Withdrawal("bo", 500), key="bo", id="p5")


if __name__ == "__main__":
    main()
