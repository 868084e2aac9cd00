"""A private broker with TLS, client certificates, a user with few permissions, and an alarm."""

import logging
import re
import threading
import traceback
from urllib.parse import quote

import pytest

import mqkit
from contract_tests.brokers import Certificates, RabbitMQ
from contract_tests.waiting import wait_until
from mqkit.adapter import Place, Record, Unavailable

PASSWORD = "s3cr3t/p@ss"


@pytest.fixture(scope="module")
def server():
    config = {"max_message_size": 1 << 20}
    with RabbitMQ(client_certs=True, username="admin", password=PASSWORD, config=config) as server:
        yield server


@pytest.fixture(scope="module")
def url(server):
    return create_url(server, f"admin:{quote(PASSWORD, safe='')}@")


def create_url(server, login="", path="", **options):
    tls = server.tls
    options = {
        "ca_file": tls.ca,
        "cert_file": tls.client_cert,
        "key_file": tls.client_key,
    } | options
    query = "&".join(f"{name}={value}" for name, value in options.items() if value)
    return f"amqps://{login}127.0.0.1:{server.port}{path}?{query}"


def test_a_certificate_alone_logs_in(server, harness):
    inlet = harness.declare()
    adapter = harness.create_adapter(create_url(server, auth="external", server_name="localhost"))
    assert adapter.send(inlet.channel, [Record(b"hello")], 60) == {}
    assert (
        harness.receive_deliveries(harness.subscribe(inlet, adapter=adapter), 1)[0].body == b"hello"
    )


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"ca_file": None}, "CERTIFICATE_VERIFY_FAILED"),
        ({"server_name": "other.example"}, "mismatch"),
        ({"ca_file": "/no/such/file"}, "cannot load"),
        ({"login": f"nobody:{quote(PASSWORD, safe='')}@"}, "refused the login"),
        ({"auth": "external", "path": "/elsewhere"}, "virtual host"),
    ],
)
def test_a_bad_certificate_or_login_is_a_config_error(server, harness, options, expected_error):
    with pytest.raises(mqkit.ConfigError, match=expected_error):
        harness.create_adapter(create_url(server, **options)).stats(harness.declare())


def test_a_certificate_from_another_authority_does_not_log_in(server, harness, tmp_path):
    untrusted = Certificates(tmp_path, "admin")
    url = create_url(
        server, auth="external", cert_file=untrusted.client_cert, key_file=untrusted.client_key
    )
    # Under TLS 1.3 the broker's alert races with its reset, so the cause is not always reported.
    with pytest.raises((mqkit.ConfigError, mqkit.Unavailable)):
        harness.create_adapter(url).stats(harness.declare())


@pytest.mark.parametrize(
    ("text", "client_options", "expected_error"),
    [
        ("amqp://127.0.0.1?ca_file=ca.pem", {}, "use amqps"),
        ("amqps://127.0.0.1?key_file=key.pem", {}, "add cert_file"),
        ("amqp://127.0.0.1?heartbeat=0", {}, "no option 'heartbeat'"),
        ("amqp://127.0.0.1", {"heartbeat": 0}, "mqkit's to set"),
        ("amqp://127.0.0.1", {"credentials": PASSWORD}, "not what pika expects"),
        ("amqp://", {}, "no host"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(text, client_options, expected_error):
    with pytest.raises(mqkit.ConfigError, match=expected_error):
        mqkit.connect(text, client_options=client_options).limits("jobs")


def test_secrets_reach_no_log_or_error(url, harness, caplog):
    caplog.set_level(logging.DEBUG)
    inlet = harness.declare()
    harness.create_adapter(url).send(inlet.channel, [Record(b"private payload")], 60)
    with pytest.raises(mqkit.ConfigError) as raised:
        harness.create_adapter(url.replace("admin:", "nobody:")).stats(inlet)

    shown = caplog.text + "".join(traceback.format_exception(raised.value))
    assert "s3cr3t" not in shown
    assert "private payload" not in shown
    assert raised.value.__cause__ is raised.value.__context__ is None


def test_a_message_over_the_servers_limit_is_refused_with_the_remedy(harness):
    inlet = harness.declare()
    [error] = harness.adapter.send(inlet.channel, [Record(bytes(2 << 20))], 60).values()
    assert isinstance(error, mqkit.MessageTooLarge)
    assert "max_message_size=1048576" in str(error)
    assert harness.adapter.send(inlet.channel, [Record(b"")], 60) == {}


def test_the_planned_permissions_are_enough_to_send_retry_and_dead_letter(server, harness):
    inlet = harness.declare()
    names_by_permission = {"configure": [], "write": [], "read": []}
    for permission in harness.adapter.plan(inlet.channel, [inlet]).permissions:
        permission, name = permission.split()
        names_by_permission[permission].append(re.escape(name))
    server.run_rabbitmqctl("add_user", "worker", "worker-password")
    server.run_rabbitmqctl(
        "set_permissions", "worker", *(f"^({'|'.join(n)})$" for n in names_by_permission.values())
    )
    attempts = []

    def fail_message(message):
        attempts.append(message.attempt)
        raise ValueError

    with mqkit.connect(create_url(server, "worker:worker-password@"), create=False) as broker:
        broker.producer(inlet.name).send("job")
        broker.consumer(inlet.name, retry=mqkit.Retry(delays=[1.5])).start(fail_message)
        [dead_letter] = wait_until(broker.dead_letters(inlet.name).list)
        assert (dead_letter.message.payload, attempts) == ("job", [1, 2])
        with pytest.raises(mqkit.ConfigError, match="permission"):
            broker.delete(inlet.name)


def test_an_alarm_fails_sends_on_time_and_lets_consumers_drain(server, harness, cleanup):
    inlet = harness.declare()
    sender = harness.create_adapter()
    assert sender.send(inlet.channel, [Record(b"before")], 60) == {}
    server.run_rabbitmqctl("set_vm_memory_high_watermark", "absolute", "1")
    cleanup.callback(server.run_rabbitmqctl, "set_vm_memory_high_watermark", "0.6")

    unknown = wait_until(lambda: sender.send(inlet.channel, [Record(b"during")], 0.5))[0]
    assert unknown.maybe_sent
    with pytest.raises(Unavailable, match="alarm") as raised:
        wait_until(lambda: sender.send(inlet.channel, [Record(b"during")], 0.2) is None)
    assert not raised.value.maybe_sent

    subscription = harness.subscribe(inlet, adapter=sender)
    [delivery] = harness.receive_deliveries(subscription, 1)
    assert delivery.body == b"before"
    assert subscription.ack([delivery], confirm=True) == {}
    sender.browse(inlet, Place.TRIALS).close()

    threads = set(threading.enumerate())
    sender.close()
    wait_until(lambda: sum(not thread.is_alive() for thread in threads) >= 2)
