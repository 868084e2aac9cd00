"""Payload types: three schema versions of an order, their upcasters, and a second schema."""

from dataclasses import dataclass

import msgspec

import mqkit


@mqkit.schema("contract.order", version=1)
@dataclass
class OrderV1:
    order_id: str
    dollars: float


@mqkit.schema("contract.order", version=2)
@dataclass
class Order:
    order_id: str
    cents: int


@mqkit.schema("contract.order", version=3)
@dataclass
class OrderV3:
    order_id: str
    cents: int
    currency: str


@mqkit.schema("contract.refund", version=1)
class Refund(msgspec.Struct):
    order_id: str


@mqkit.upcaster(Order, from_version=1)
def convert_dollars_to_cents(old):
    return {"order_id": old["order_id"], "cents": round(old["dollars"] * 100)}


@mqkit.upcaster(OrderV3, from_version=2)
def add_currency(old):
    return old | {"currency": "USD"}
