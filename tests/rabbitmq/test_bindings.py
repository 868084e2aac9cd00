"""Changing the address of a topic whose group exists."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from mqkit.adapter import DefinitionMismatch, Inlet

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def exchange(native):
    return native.create_exchange("topic")


def declare_address(adapter, inlet, address):
    channel = replace(inlet.channel, address=address)
    adapter.declare(channel, [Inlet(channel, inlet.group)])


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "stale_key"),
    [
        ("/order.*", "/order.placed", "order.*"),
        ("/order.#", "/order.*", "order.#"),
        ("/order.*,refund", "/order.*", "refund"),
        ("", "/order.*", "#"),
    ],
)
def test_a_narrowed_address_is_refused(harness, exchange, first_keys, second_keys, stale_key):
    inlet = harness.declare("billing", address=exchange + first_keys)

    for _ in range(2):
        with pytest.raises(DefinitionMismatch) as caught:
            declare_address(harness.create_adapter(), inlet, exchange + second_keys)
        assert f"with key {stale_key!r}" in str(caught.value)
    declare_address(harness.adapter, inlet, exchange + first_keys)


def test_another_exchange_or_no_address_is_refused_and_binds_nothing(harness, native, exchange):
    inlet, other = harness.declare("billing", address=exchange), native.create_exchange("topic")

    for address in (other, None):
        with pytest.raises(DefinitionMismatch, match=exchange):
            declare_address(harness.adapter, inlet, address)

    native.publish_message("order.placed", b"m", other)
    assert native.get_depth(inlet.name) == 0


def test_an_address_can_be_reordered_and_widened(harness, native, exchange):
    inlet = harness.declare("billing", address=f"{exchange}/order.placed,refund")

    for keys in ("/refund,order.placed", "/order.*,refund", "/order.#,refund,user", ""):
        declare_address(harness.adapter, inlet, exchange + keys)

    native.publish_message("order.placed", b"m", exchange)
    native.publish_message("anything", b"m", exchange)
    assert len(harness.receive_deliveries(harness.subscribe(inlet, 10), 2)) == 2
    assert native.get_depth(inlet.name) == 0


@pytest.mark.parametrize("remedy", ["unbind", "delete the queue"])
def test_an_address_can_be_narrowed_once_the_binding_is_gone(harness, native, exchange, remedy):
    inlet = harness.declare("billing", address=f"{exchange}/order.*")
    if remedy == "unbind":
        native.channel.queue_unbind(inlet.name, exchange, "order.*")
        native.channel.queue_delete(f"{inlet.name}--bindings")
    else:
        native.channel.queue_delete(inlet.name)

    for _ in range(2):
        declare_address(harness.adapter, inlet, f"{exchange}/order.placed")

    for key in ("order.cancelled", "order.placed"):
        native.publish_message(key, key.encode(), exchange)
    assert native.get_message(inlet.name)[2] == b"order.placed"


def test_concurrent_declares_leave_one_record_of_version_1(harness, native, exchange):
    inlet = harness.declare("billing", address=f"{exchange}/a")
    adapters = [harness.create_adapter() for _ in range(4)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: declare_address(each, inlet, f"{exchange}/a,b"), adapters))

    queue = f"{inlet.name}--bindings"
    method, _, body = native.get_message(queue)
    assert body.decode() == f'{{"v":1,"bindings":[["{exchange}","a"],["{exchange}","b"]]}}'
    assert method.message_count == 0
