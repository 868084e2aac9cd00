import select
import socket
from contextlib import ExitStack, suppress

import pytest

from contract_tests.brokers import Proxy

TEST_TIMEOUT = 60


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TEST_TIMEOUT)
        yield listener


@pytest.fixture
def proxy(listener):
    with Proxy(listener.getsockname()[1]) as proxy:
        yield proxy


@pytest.fixture
def open_connection(listener, proxy):
    """A function that connects through the proxy, and returns the client and server sockets."""
    with ExitStack() as stack:

        def open_connection():
            client = stack.enter_context(connect_to_proxy(proxy))
            server = stack.enter_context(listener.accept()[0])
            server.settimeout(TEST_TIMEOUT)
            return client, server

        yield open_connection


def connect_to_proxy(proxy):
    return socket.create_connection(("127.0.0.1", proxy.port), TEST_TIMEOUT)


def is_forwarded(source, sink):
    source.sendall(b"x")
    return sink.recv(1) == b"x"


def is_closed(endpoint):
    with suppress(ConnectionResetError):
        return endpoint.recv(1) == b""
    return True


def has_no_data(endpoint):
    return not select.select([endpoint], [], [], 0.1)[0]


def test_data_and_eof_are_forwarded(open_connection):
    client, server = open_connection()
    assert is_forwarded(client, server)
    assert is_forwarded(server, client)
    client.close()
    assert is_closed(server)


def test_cut_closes_old_and_new_connections_until_healed(proxy, open_connection):
    client, server = open_connection()
    proxy.close_connections()
    assert is_closed(client)
    assert is_closed(server)
    with connect_to_proxy(proxy) as new_client:
        assert is_closed(new_client)
    proxy.resume_traffic()
    assert is_forwarded(*open_connection())


def test_stall_delivers_everything_after_healing(proxy, open_connection):
    client, server = open_connection()
    proxy.delay_traffic()
    client.sendall(b"held")
    client.close()
    assert has_no_data(server)
    proxy.resume_traffic()
    assert server.recv(4) == b"held"
    assert is_closed(server)


def test_a_swallowed_connection_stays_open_and_drops_data_after_healing(proxy, open_connection):
    client, server = open_connection()
    assert is_forwarded(client, server)
    proxy.drop_traffic()
    client.sendall(b"lost")
    proxy.resume_traffic()
    client.close()
    assert is_forwarded(*open_connection())
    assert has_no_data(server)


def test_stop_closes_stalled_connections(proxy, open_connection):
    client, _ = open_connection()
    proxy.delay_traffic()
    client.sendall(b"held")
    proxy.stop()
    assert is_closed(client)


def test_route_changes_only_the_address(proxy):
    url = "amqp://guest:guest@127.0.0.1:{}/vhost"
    assert proxy.route_url(url.format(proxy.target_port)) == url.format(proxy.port)
