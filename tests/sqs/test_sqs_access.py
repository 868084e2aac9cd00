"""The adapter's options, logins, permissions and secrets."""

import logging
import traceback
from secrets import token_hex

import pytest

from contract_tests.brokers import Certificates
from mqkit.adapter import Channel, ConfigError, Inlet, Record
from tests.sqs.emulator_proxy import EmulatorProxy
from tests.sqs.helpers import send_records


def test_a_queue_url_of_another_region_is_refused_before_any_request(harness, proxy):
    channel = Channel("jobs", address="https://sqs.eu-west-1.example.invalid/123456789012/jobs")

    with pytest.raises(ConfigError, match="connect to its region"):
        harness.create_adapter(proxy.url).send(channel, [Record(b"astray")], 60)

    assert proxy.requests == []


@pytest.mark.parametrize(("operation", "count"), [("SendMessage", 1), ("SendMessageBatch", 2)])
def test_a_missing_encryption_key_is_not_a_missing_queue(harness, proxy, operation, count):
    inlet = harness.declare()
    proxy.refuse_requests(operation, status=400, code="KMS.NotFoundException")

    failures = harness.create_adapter(proxy.url).send(inlet.channel, [Record(b"m")] * count, 60)

    assert [type(error) for error in failures.values()] == [ConfigError] * count
    assert all("KMS" in str(error) for error in failures.values())


def test_the_permission_to_publish_is_enough_to_send(harness, proxy):
    inlet = harness.declare("billing")
    proxy.refuse_requests("ListSubscriptionsByTopic", code="AuthorizationError")
    adapter = harness.create_adapter(proxy.url)

    assert adapter.groups(inlet.channel) is None
    send_records(adapter, inlet, Record(b"sent"))


def test_a_server_is_trusted_only_by_its_certificate(harness, endpoint, cleanup, tmp_path):
    inlet = harness.declare()
    certificates = Certificates(tmp_path)
    proxy = cleanup.enter_context(EmulatorProxy(endpoint.removeprefix("http://"), certificates))

    with pytest.raises(ConfigError, match="certificate"):
        harness.create_adapter(proxy.url).stats(inlet)
    assert harness.create_adapter(proxy.url, verify=str(certificates.ca)).stats(inlet).ready == 0


def test_credentials_come_from_the_environment_a_profile_or_the_url(
    harness, proxy, monkeypatch, tmp_path
):
    inlet = harness.declare()
    profiles = tmp_path / "credentials"
    profiles.write_text("[ops]\naws_access_key_id = PROFILE\naws_secret_access_key = s\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(profiles))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ENVIRONMENT")

    for url in (proxy.url, f"{proxy.url}&profile=ops", proxy.url.replace("//", "//URL:secret@", 1)):
        harness.create_adapter(url).stats(inlet)

    assert proxy.logins == {"ENVIRONMENT", "PROFILE", "URL"}
    with pytest.raises(ConfigError, match="nobody"):
        harness.create_adapter(f"{proxy.url}&profile=nobody").stats(inlet)


def test_a_secret_key_reaches_no_error_or_log(harness, proxy, caplog):
    caplog.set_level(logging.DEBUG)
    secret = "made-up-" + "secret"
    error_response = {"__type": "InvalidClientTokenId", "message": f"bad {secret[:4]}"}
    proxy.rules["GetQueueUrl"] = lambda params, forward: (403, error_response)
    adapter = harness.create_adapter(
        proxy.url, aws_access_key_id="KEY", aws_secret_access_key=secret
    )

    with pytest.raises(ConfigError, match="InvalidClientTokenId") as caught:
        adapter.stats(Inlet(Channel("jobs")))

    assert caught.value.__context__ is None
    assert secret not in caplog.text + "".join(traceback.format_exception(caught.value))


def test_a_session_token_reaches_no_error_or_log(harness, proxy, native, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    token = "made-up-" + token_hex(8)
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    error_text = f"No match.\n\nIt should have been\n'POST\nx-amz-security-token:{token}'"
    error_response = {"__type": "SignatureDoesNotMatch", "message": error_text}
    proxy.rules["GetQueueUrl"] = lambda params, forward: (403, error_response)

    with pytest.raises(ConfigError, match="No match") as caught:
        harness.create_adapter(proxy.url).stats(Inlet(Channel("jobs")))
    native.sqs.list_queues(QueueNamePrefix="none")

    assert token not in caplog.text + str(caught.value)
    assert "CanonicalRequest" in caplog.text  # From the application's own call.


@pytest.mark.parametrize(
    ("bad_url", "client_options", "expected_error"),
    [
        ("sqs://127.0.0.1:4566", {}, "endpoint_url"),
        ("sqs://us-east-1?endpoint_url=127.0.0.1:4566", {}, "must start with"),
        ("sqs://us-east-1?region=x", {}, "no option 'region'"),
        ("sqs://us-east-1", {"retries": {"max_attempts": 3}}, "no client option 'retries'"),
    ],
)
def test_bad_options_are_refused_at_once(harness, bad_url, client_options, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        harness.create_adapter(bad_url, **client_options)
