"""Order processing, from send to redrive. Runs in memory, or on the broker in MQKIT_URL."""

import logging
import os
import queue
import secrets
from dataclasses import dataclass

import mqkit


@mqkit.schema("order.placed", version=1)
@dataclass
class OldOrderPlaced:
    """The payload of a service that has not been upgraded."""

    order_id: str
    dollars: float


@mqkit.schema("order.placed", version=2)
@dataclass
class OrderPlaced:
    order_id: str
    cents: int


@mqkit.upcaster(OrderPlaced, from_version=1)
def convert_dollars_to_cents(old: dict) -> dict:
    return {"order_id": old["order_id"], "cents": round(old["dollars"] * 100)}


orders = mqkit.Topic("orders", OrderPlaced, groups=["billing"], dedupe=True)
old_orders = mqkit.Topic("orders", OldOrderPlaced, groups=["billing"], dedupe=True)

app = mqkit.App()
declined_cards = {"A5"}


@app.handler(orders, group="billing", retry=mqkit.Retry(attempts=3, delay=0.2))
def bill_order(message: mqkit.Message[OrderPlaced]) -> None:
    order = message.payload
    if order.order_id == "A2" and message.attempt == 1:
        raise TimeoutError("the payment gateway is slow")
    if order.order_id in declined_cards:
        raise PermissionError("card declined")


class OutcomePrinter(mqkit.Observer):
    """Queues each message's outcome, so that the main thread prints them in order."""

    def __init__(self) -> None:
        self._events: queue.Queue[tuple[str, mqkit.Message]] = queue.Queue()

    def settled(self, outcome, messages):
        for message in messages:
            self._events.put((outcome, message))

    def print_until(self, final_outcome: str) -> None:
        """Print outcomes up to and including `final_outcome`."""
        outcome = None
        while outcome != final_outcome:
            outcome, message = self._events.get(timeout=120)
            if outcome in ("deferred", "released"):
                continue
            order = message.payload
            result = {"duplicate": "duplicate skipped"}.get(outcome, outcome.replace("_", "-"))
            if message.version < 2:
                result += f", upcast from version {message.version}"
            print(f"   {order.order_id}  {order.cents} cents  attempt {message.attempt}  {result}")


def main() -> None:
    logging.getLogger("mqkit").setLevel(logging.CRITICAL)
    printer = OutcomePrinter()
    url = os.environ.get("MQKIT_URL") or "memory://"
    # One process runs the whole demo, so its dedupe records can use the memory store on any broker.
    options = {"namespace": f"demo-{secrets.token_hex(4)}", "store": "memory://"}
    with mqkit.connect(url, observers=[printer], **options) as broker:
        print(f"Running on {broker}")
        with app.start(broker):
            run_scenarios(broker, printer)
        broker.delete(orders)


def run_scenarios(broker: mqkit.Broker, printer: OutcomePrinter) -> None:
    producer = broker.producer(orders)

    print("\n1. An order is billed")
    producer.send(OrderPlaced("A1", 995), idempotency_key="order-A1")
    printer.print_until("handled")

    print("\n2. The gateway times out, so the order is retried")
    producer.send(OrderPlaced("A2", 2500))
    printer.print_until("handled")

    print("\n3. The first order is sent again, and is not billed twice")
    producer.send(OrderPlaced("A1", 995), idempotency_key="order-A1")
    printer.print_until("duplicate")

    print("\n4. An old service sends version 1, in dollars")
    broker.producer(old_orders).send(OldOrderPlaced("A4", 12.5))
    printer.print_until("handled")

    print("\n5. A card is declined on every attempt")
    producer.send(OrderPlaced("A5", 4200))
    printer.print_until("dead_lettered")
    dead_letters = broker.dead_letters(orders, "billing")
    for entry in dead_letters.list():
        print(f"   dead letter: {entry.error}, after {entry.attempts} attempts")

    print("\n6. The card is fixed, and the dead letter redriven")
    declined_cards.clear()
    print(f"   redriven: {dead_letters.redrive(all=True)}")
    printer.print_until("handled")


if __name__ == "__main__":
    try:
        main()
    except mqkit.Error as error:
        raise SystemExit(f"error: {error}") from None
