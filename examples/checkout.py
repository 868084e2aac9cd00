"""A checkout API that sends orders through the outbox, and returns 503 under backpressure."""

import os
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, PositiveInt
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import mqkit
from mqkit.sql import Outbox, Relay, Unsent, add_tables

MAX_BACKLOG = 50


@mqkit.schema("order.placed")
@dataclass
class OrderPlaced:
    order_id: int
    item: str
    quantity: int


warehouse = mqkit.Queue("warehouse", OrderPlaced, max_depth=MAX_BACKLOG)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    quantity: Mapped[int]


class Cart(BaseModel):
    item: str
    quantity: PositiveInt


add_tables(Base.metadata)
engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
outbox, unsent = Outbox(), Unsent(engine)


@asynccontextmanager
async def lifespan(api: FastAPI):
    Base.metadata.create_all(engine)
    async with mqkit.aio.connect() as broker, Relay(broker, engine):
        yield


api = FastAPI(lifespan=lifespan)


@api.post("/orders", status_code=201)
def place_order(cart: Cart) -> OrderPlaced:
    # The outbox grows while the queue is at max_depth or the broker is unavailable.
    if unsent.stats().waiting >= MAX_BACKLOG:
        raise HTTPException(503, "too many orders are waiting", {"Retry-After": "5"})

    with Session(engine) as session, session.begin():  # Commits the row and message atomically.
        order = Order(item=cart.item, quantity=cart.quantity)
        session.add(order)
        session.flush()
        placed = OrderPlaced(order.id, order.item, order.quantity)
        outbox.add(session, warehouse, placed)
    return placed
