"""A server with mutual TLS, logins and access control, behind a proxy."""

import base64
import json
import logging
import time
import traceback
from secrets import token_hex

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

import mqkit
from contract_tests.brokers import Kafka, Proxy
from contract_tests.brokers.ports import Ports
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import Channel, ConfigError, Record, SubscriptionLost, Unavailable

PASSWORD = "s3cret-Pa55"
SECURITY = "org.apache.kafka.common.security"


@pytest.fixture(scope="module")
def server():
    """Clients connect through `server.proxy`. The user "tenant" starts with no permissions."""
    users = f'user_mqkit="{PASSWORD}" user_tenant="{PASSWORD}"'
    server = Kafka(client_certs=True, password=PASSWORD)
    server.properties |= {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:mqkit;User:ANONYMOUS",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.client.plain.sasl.jaas.config": (
            f"{SECURITY}.plain.PlainLoginModule required {users};"
        ),
        "listener.name.client.oauthbearer.sasl.jaas.config": (
            f"{SECURITY}.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="mqkit";'
        ),
    }
    with Proxy(server.port) as server.proxy:
        server.advertised_port = server.proxy.port
        with server:
            yield server


def build_url(server, login=f"mqkit:{PASSWORD}@", options=""):
    tls = server.tls
    files = f"cert_file={tls.client_cert}&key_file={tls.client_key}&ca_file={tls.ca}"
    return f"{server.url.replace('//', '//' + login)}?tls=true&{files}{options}"


@pytest.fixture(scope="module")
def url(server):
    return build_url(server)


@pytest.fixture
def native_properties(server):
    return {
        "bootstrap.servers": server.url.removeprefix("kafka://"),
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(server.tls.ca),
        "ssl.certificate.location": str(server.tls.client_cert),
        "ssl.key.location": str(server.tls.client_key),
        "sasl.mechanism": "PLAIN",
        "sasl.username": "mqkit",
        "sasl.password": PASSWORD,
    }


def assert_round_trip(harness, adapter):
    inlet = harness.declare()
    assert adapter.send(inlet.channel, [Record(b"hello")], TEST_TIMEOUT) == {}
    assert (
        harness.receive_deliveries(harness.subscribe(inlet, adapter=adapter), 1)[0].body == b"hello"
    )


def grant_permissions(native, kind, name, *operations):
    literal, allow = ResourcePatternType.LITERAL, AclPermissionType.ALLOW
    rules = [AclBinding(kind, name, literal, "User:tenant", "*", o, allow) for o in operations]
    for future in native.admin.create_acls(rules).values():
        future.result()


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_passwords_work_over_tls(server, harness, mechanism):
    assert_round_trip(
        harness, harness.create_adapter(build_url(server, options=f"&mechanism={mechanism}"))
    )


def test_an_oauth_callback_supplies_the_token(server, harness):
    def create_token(_):
        expires = time.time() + 600
        parts = [{"alg": "none"}, {"sub": "mqkit", "iat": time.time() - 5, "exp": expires}]
        encoded = [base64.urlsafe_b64encode(json.dumps(p).encode()).rstrip(b"=") for p in parts]
        return b".".join([*encoded, b""]).decode(), expires

    assert_round_trip(
        harness, harness.create_adapter(build_url(server, login=""), oauth_cb=create_token)
    )


def test_the_second_host_is_used_when_the_first_is_down(server, harness, url, cleanup):
    ports = Ports()
    cleanup.callback(ports.release)

    assert_round_trip(
        harness, harness.create_adapter(url.replace("@", f"@127.0.0.1:{ports.reserve_port()},"))
    )


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_a_wrong_password_is_a_config_error_and_is_never_shown(server, caplog, capfd, mechanism):
    caplog.set_level(logging.DEBUG)
    secret = "wr0ng-" + token_hex(4)
    url = build_url(server, f"mqkit:{secret}@", f"&mechanism={mechanism}&timeout=60")
    options = {"debug": "all", "log_level": 7}

    with (
        mqkit.connect(url, client_options=options) as broker,
        pytest.raises(mqkit.ConfigError, match="login") as caught,
    ):
        broker.producer("jobs").send("job")

    shown = [
        *traceback.format_exception(caught.value),
        caplog.text,
        *capfd.readouterr(),
        repr(broker),
    ]
    assert caplog.text
    assert secret not in "".join(shown)


def test_an_untrusted_certificate_is_refused(harness, url):
    adapter = harness.create_adapter(url.partition("&ca_file")[0])

    with pytest.raises(ConfigError, match="certificate"):
        adapter.groups(harness.declare().channel)


def test_a_certificate_for_another_name_is_refused(harness, url):
    # The same address, by a name that the certificate does not list.
    adapter = harness.create_adapter(url.replace("@127.0.0.1", "@127.1"))

    with pytest.raises(ConfigError, match="certificate"):
        adapter.groups(harness.declare().channel)


def test_a_missing_client_certificate_is_a_config_error(server, harness, url):
    adapter = harness.create_adapter(f"{url.partition('&')[0]}&ca_file={server.tls.ca}")

    with pytest.raises(ConfigError, match="cert_file"):
        adapter.groups(harness.declare().channel)


def test_a_missing_ca_file_is_a_config_error(harness, url):
    with pytest.raises(ConfigError, match=r"ssl\.ca\.location"):
        harness.create_adapter(url + ".missing").groups(harness.declare().channel)


def test_existing_resources_retry_and_dead_letter_without_admin_permissions(server, native):
    address, dead, name = native.create_topic(), native.create_topic(), f"native.{token_hex(5)}"
    group = mqkit.Group("billing", address=name, dead_letter=dead)
    topic = mqkit.Topic("orders", address=address, groups=[group])
    url = build_url(server, f"tenant:{PASSWORD}@", "&timeout=60")
    attempts = []

    def fail_message(message):
        attempts.append(message.attempt)
        raise ValueError

    with mqkit.connect(url, create=False) as broker:
        with pytest.raises(mqkit.ConfigError, match="permissions"):
            broker.producer(topic).send("early")
        grant_permissions(native, ResourceType.GROUP, name, AclOperation.READ)
        for item in (address, dead):
            grant_permissions(
                native, ResourceType.TOPIC, item, AclOperation.READ, AclOperation.WRITE
            )

        broker.consumer(topic, group="billing", retry=mqkit.Retry(delays=[0.1])).start(fail_message)
        broker.producer(topic).send("job")
        [letter] = wait_until(broker.dead_letters(topic, group="billing").list)

    assert (letter.message.payload, attempts) == ("job", [1, 2])


def test_a_stalled_connection_fails_sends_as_unknown_and_ends_the_subscription(
    server, harness, cleanup
):
    inlet = harness.declare()
    harness.send(inlet, [0])
    subscription = harness.subscribe(inlet, adapter=harness.create_adapter(timeout=5), lease=3)
    [held] = harness.receive_deliveries(subscription, 1)
    cleanup.callback(server.proxy.resume_traffic)

    server.proxy.delay_traffic()

    [error] = harness.adapter.send(inlet.channel, [Record(b"1")], 1).values()
    assert isinstance(error, Unavailable)
    assert error.maybe_sent
    with pytest.raises(Unavailable) as caught:
        harness.adapter.send(inlet.channel, [Record(b"2")], 1)
    assert not caught.value.maybe_sent
    with pytest.raises(SubscriptionLost):
        wait_until(lambda: subscription.extend([held]))
    with pytest.raises(SubscriptionLost):
        subscription.ack([held])

    server.proxy.resume_traffic()
    [again] = harness.receive_deliveries(harness.subscribe(inlet, lease=3), 1)
    assert (again.body, again.redeliveries) == (b"0", 1)


def test_flags_are_ignored_without_the_group_permission(server, harness, native):
    channel = harness.declare().channel
    harness.adapter.set_flag(channel, "dedupe", True)
    grant_permissions(native, ResourceType.TOPIC, channel.name, AclOperation.WRITE)
    # If the denial were not detected, these calls would raise Unavailable at the timeout.
    tenant = harness.create_adapter(build_url(server, f"tenant:{PASSWORD}@"), timeout=30)

    tenant.set_flag(channel, "dedupe", False)

    assert not tenant.has_flag(channel, "dedupe")
    tenant.delete(Channel(channel.name, address=channel.name), [])
    assert harness.adapter.has_flag(channel, "dedupe")
