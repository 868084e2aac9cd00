"""A store that can never be used raises `ConfigError`, and `client_options` reach its client."""

import pytest

from contract_tests.brokers import Redis
from contract_tests.brokers.ports import format_authority
from mqkit.adapter import Claim, ConfigError


def assert_store_is_refused(store, advice):
    for operation in (
        lambda: store.claim("jobs", ["key"], "owner", 60),
        lambda: store.complete("jobs", ["key"], 60),
        lambda: store.put_results("jobs", {"id": b""}, 60),
        lambda: store.get_result("jobs", "id"),
    ):
        with pytest.raises(ConfigError, match=advice):
            operation()


def test_certificates_and_logins_are_checked_and_can_be_client_options(harness, tmp_path):
    (invalid_file := tmp_path / "invalid.pem").write_text("not a certificate")
    with Redis(tls=True, password="right") as server:
        url = f"rediss://{format_authority(server.port)}"
        ca_data = server.tls.ca.read_text()

        for query, client_options, advice in [
            ("", {"password": "right"}, "ca_file"),
            (f"?ca_file={invalid_file}", {}, "ca_file"),
            (f"?cert_file={invalid_file}", {}, "cert_file"),
            ("", {"ssl_ca_data": "not a certificate"}, "ca_file"),
            ("", {"ssl_ca_data": ca_data}, "user name and password"),
            ("", {"ssl_ca_data": ca_data, "password": "wrong"}, "user name and password"),
        ]:
            assert_store_is_refused(
                harness.create_adapter(url + query, **client_options).store(), advice
            )

        store = harness.create_adapter(url, ssl_ca_data=ca_data, password="right").store()
        assert store.claim("jobs", ["key"], "owner", 60) == [Claim.ACQUIRED]


@pytest.mark.parametrize("rules", [["~other:*", "+@all"], ["~*", "+@all", "-set", "-get"]])
def test_a_missing_permission_is_a_config_error(harness, native, rules):
    native.execute_command("ACL", "SETUSER", "limited", "reset", "on", ">secret", *rules)

    store = harness.create_adapter(username="limited", password="secret").store()

    assert_store_is_refused(store, "grant the user")


def test_flags_are_ignored_without_the_hash_permissions(harness, native):
    channel = harness.declare().channel
    harness.adapter.set_flag(channel, "dedupe", True)
    native.execute_command("ACL", "SETUSER", "sender", "on", ">secret", "~*", "+@all", "-@hash")
    sender = harness.create_adapter(username="sender", password="secret")

    sender.set_flag(channel, "dedupe", False)

    assert not sender.has_flag(channel, "dedupe")
    assert harness.adapter.has_flag(channel, "dedupe")
