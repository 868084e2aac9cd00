"""The adapter's options, logins, permissions and secrets."""

import json
import logging
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from secrets import token_hex

import pytest

from mqkit.adapter import (
    Channel,
    ConfigError,
    Facilities,
    Inlet,
    Record,
)
from mqkit_pubsub import api, grants
from tests.pubsub.helpers import get_path, send_records

AGENT = "serviceAccount:service-42@gcp-sa-pubsub.iam.gserviceaccount.com"


@pytest.fixture
def http_server(cleanup):
    """A server that returns the JSON in `pages` for each path there, and 403 otherwise."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in server.pages else 403)
            self.end_headers()
            self.wfile.write(json.dumps(server.pages.get(self.path)).encode())

    server = cleanup.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
    server.pages, server.url = {}, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    cleanup.callback(server.shutdown)
    return server


def test_the_service_agent_is_granted_its_roles_once_beside_those_of_others(harness, proxy):
    inlet = Inlet(Channel(f"test-{token_hex(5)}"))
    proxy.policies[get_path(inlet)].bindings.add(role="roles/pubsub.subscriber", members=["user:u"])

    for _ in range(2):
        harness.declare(adapter=harness.connect_through(proxy), name=inlet.name)

    granted = {
        resource: [(binding.role, *binding.members) for binding in policy.bindings]
        for resource, policy in proxy.policies.items()
    }
    assert granted == {
        get_path(inlet): [("roles/pubsub.subscriber", "user:u", AGENT)],
        get_path(inlet) + "--retry": [("roles/pubsub.subscriber", AGENT)],
        get_path(inlet, "topics") + "--dead": [("roles/pubsub.publisher", AGENT)],
    }
    assert len(proxy.get_requests(api.SET_POLICY)) == 3


def test_without_the_permission_to_grant_declare_names_the_remedy(harness, proxy):
    proxy.refuse_requests(api.GET_POLICY)

    with pytest.raises(ConfigError, match=f"{AGENT}.*grant=false"):
        harness.declare(adapter=harness.connect_through(proxy))
    inlet = harness.declare(adapter=harness.connect_through(proxy, "&grant=false"))
    assert harness.adapter.inspect(inlet) == Facilities()


def test_the_project_number_is_looked_up_or_required_in_the_url(
    harness, proxy, http_server, monkeypatch
):
    monkeypatch.setattr(grants, "PROJECTS_URL", http_server.url)
    with pytest.raises(ConfigError, match="project_number"):
        harness.declare(adapter=harness.connect_through(proxy, ""))

    http_server.pages["/mqkit-test"] = {"name": "projects/42"}
    inlet = harness.declare(adapter=harness.connect_through(proxy, ""))

    assert proxy.policies[get_path(inlet)].bindings[0].members == [AGENT]


def test_publisher_and_subscriber_roles_are_enough_once_all_exists(harness, proxy):
    inlet = harness.declare("billing")
    proxy.refuse_requests(api.GET_TOPIC, api.GET_SUBSCRIPTION, api.LIST_SUBSCRIPTIONS)
    adapter = harness.connect_through(proxy)

    assert adapter.groups(inlet.channel) is None
    assert adapter.inspect(inlet) == Facilities()
    send_records(adapter, inlet, Record(b"sent"))
    assert (
        harness.receive_deliveries(harness.subscribe(inlet, adapter=adapter), 1)[0].body == b"sent"
    )

    proxy.denied_permissions.add("pubsub.topics.publish")
    assert adapter.inspect(inlet).places == frozenset()
    proxy.denied_permissions.add("pubsub.subscriptions.consume")
    with pytest.raises(ConfigError, match=r"roles/pubsub\.subscriber"):
        adapter.inspect(inlet)


def test_application_default_credentials_log_in(harness, proxy, monkeypatch, tmp_path):
    inlet = harness.declare()
    # The token has not expired, so google-auth makes no request.
    account = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "unused")
    account |= {"type": "authorized_user", "token": "from-file", "expiry": "2999-01-01T00:00:00Z"}
    key_file = tmp_path / "key.json"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file))
    ssl_credentials = proxy.client_options["ssl_credentials"]
    with pytest.raises(ConfigError, match="Application Default Credentials"):
        harness.create_adapter(proxy.url, ssl_credentials=ssl_credentials).stats(inlet)

    key_file.write_text(json.dumps(account))
    harness.create_adapter(proxy.url, ssl_credentials=ssl_credentials).stats(inlet)

    assert proxy.logins == {"Bearer from-file"}


def test_an_untrusted_server_is_refused_and_the_token_stays_secret(harness, proxy, caplog):
    caplog.set_level(logging.DEBUG)
    credentials = proxy.client_options["credentials"]

    with pytest.raises(ConfigError, match="certificate") as caught:
        harness.create_adapter(proxy.url, credentials=credentials).stats(Inlet(Channel("jobs")))

    assert proxy.requests == []
    assert caught.value.__context__ is None
    assert credentials.token not in caplog.text + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("bad_url", "client_options", "expected_error"),
    [
        ("pubsub://127.0.0.1:8085", {}, "emulator=HOST:PORT"),
        ("pubsub://p?emulator=", {}, "cannot be empty"),
        ("pubsub://p?emulator=127.0.0.1:1&endpoint=127.0.0.1:1", {}, "keep one"),
        ("pubsub://p?project_number=x", {}, "project_number"),
        ("pubsub://p", {"credentials": "key.json"}, "must be a google.auth"),
        ("pubsub://p", {"retry": None}, "no client option 'retry'"),
    ],
)
def test_bad_options_are_refused_at_once(harness, bad_url, client_options, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        harness.create_adapter(bad_url, **client_options)
