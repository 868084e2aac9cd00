"""Messages that wait, without spending attempts, until they can be decoded."""

from dataclasses import dataclass

import pytest

import mqkit


@mqkit.schema("invoice", version=1)
@dataclass
class InvoiceV1:
    amount: int


@mqkit.schema("invoice", version=2)
@dataclass
class InvoiceV2:
    amount: int


@mqkit.schema("refund")
@dataclass
class Refund:
    amount: int


def test_skip_drops_an_unknown_type_but_keeps_a_newer_version(mqkit_broker):
    app, handled = mqkit.App(), []
    app.handler(mqkit.Queue("q", InvoiceV1), on_unknown="skip")(lambda m: handled.append(m))
    mqkit_broker.producer(mqkit.Queue("q", InvoiceV2 | Refund)).send_batch(
        [InvoiceV2(1), Refund(2)]
    )
    mqkit_broker.drain(app, advance=600)
    assert (handled, mqkit_broker.stats("q")) == ([], mqkit.Stats(0, 0, 1, 0))

    upgraded = mqkit.App()
    upgraded.handler(mqkit.Queue("q", InvoiceV2))(lambda m: handled.append(m.payload))
    mqkit_broker.drain(upgraded)
    assert handled == [InvoiceV2(1)]


@pytest.mark.parametrize("ordered", [False, True])
def test_messages_wait_while_their_codec_is_unreachable(mqkit_broker, ordered):
    class RegistryCodec:
        content_type = "application/x-registry"
        is_reachable = True

        def encode(self, payload):
            return bytes([payload])

        def decode(self, data, payload_type):
            if not self.is_reachable:
                raise ConnectionError("the schema registry is down")
            return data[0]

    app, codec, handled = mqkit.App(), RegistryCodec(), []
    queue = mqkit.Queue("q", codec=codec, ordered=ordered)
    app.handler(queue)(lambda message: handled.append((message.payload, message.attempt)))
    mqkit_broker.producer(queue).send_batch(mqkit.Outgoing(n, key="k") for n in range(3))
    codec.is_reachable = False
    mqkit_broker.drain(app, advance=300)
    assert (handled, mqkit_broker.dead(queue)) == ([], [])

    codec.is_reachable = True
    mqkit_broker.drain(app)
    assert (handled if ordered else sorted(handled)) == [(0, 1), (1, 1), (2, 1)]
