"""Connection failures, failovers, cluster redirects and authentication."""

import logging
import traceback
from contextlib import suppress

import pytest
import redis
from redis.crc import key_slot

from contract_tests.brokers import Redis, RedisCluster, RedisSentinel
from contract_tests.brokers.ports import format_authority
from contract_tests.waiting import wait_until
from mqkit.adapter import Channel, ConfigError, Inlet, Place, Record, Stats, Unavailable

SECRET = "made-up/secret"


def retry_until_available(action):
    """Call `action` until it does not raise `Unavailable`, and return its result."""

    def try_action():
        with suppress(Unavailable):
            return [action()]

    return wait_until(try_action)[0]


def assert_round_trip(harness, adapter, **options):
    inlet = harness.declare(adapter=adapter, **options)
    harness.send(inlet, b"1", b"2", adapter=adapter)
    adapter.put(inlet, Place.RETRY, [Record(b"3", delay=0.01)])
    subscription = harness.subscribe(inlet, adapter=adapter)
    deliveries = harness.receive_deliveries(subscription, 3)
    subscription.ack(deliveries[:2])
    subscription.release(deliveries[2:])
    subscription.ack(harness.receive_deliveries(subscription, 1))
    assert adapter.stats(inlet) == Stats(0, 0, 0, 0)
    return inlet


def test_a_failed_send_reports_maybe_sent_and_is_never_repeated(harness, proxy):
    inlet = harness.declare()
    adapter = harness.create_adapter(proxy.route_url(harness.url), timeout=170)
    harness.send(inlet, b"first", adapter=adapter)

    proxy.delay_traffic()
    with pytest.raises(Unavailable) as written:
        adapter.send(inlet.channel, [Record(b"stalled")], 0.2)
    with pytest.raises(Unavailable) as unconnected:
        adapter.send(inlet.channel, [Record(b"never written")], 0.2)
    proxy.resume_traffic()
    harness.send(inlet, b"last", adapter=adapter)

    assert (written.value.maybe_sent, unconnected.value.maybe_sent) == (True, False)
    deliveries = harness.receive_deliveries(harness.subscribe(inlet), 3)
    assert sorted(delivery.body for delivery in deliveries) == [b"first", b"last", b"stalled"]
    assert harness.adapter.stats(inlet).ready == 0


def test_a_large_send_on_a_stalled_connection_times_out(harness, proxy):
    inlet = harness.declare()
    adapter = harness.create_adapter(proxy.route_url(harness.url), timeout=600)
    harness.send(inlet, b"first", adapter=adapter)
    proxy.delay_traffic()
    with pytest.raises(Unavailable, match="Timeout"):
        adapter.send(inlet.channel, [Record(bytes(16 << 20))], 0.2)


def test_closed_connections_and_a_flushed_script_cache_fail_no_send(harness, native):
    inlet = harness.declare()
    harness.send(inlet, b"1", b"2")
    native.client_kill_filter(_type="normal", skipme=True)
    native.script_flush()
    harness.send(inlet, b"3", b"4")
    assert harness.adapter.stats(inlet).ready == 4


@pytest.mark.parametrize("ordered", [False, True], ids=["unordered", "ordered"])
def test_entries_in_a_lost_reply_are_redelivered(harness, proxy, ordered):
    inlet = harness.declare(ordered=ordered, partitions=1)
    adapter = harness.create_adapter(proxy.route_url(harness.url), timeout=1)
    subscription = retry_until_available(lambda: harness.subscribe(inlet, adapter=adapter))
    harness.send(inlet, b"1", b"2", b"3", key="k")
    [held] = wait_until(lambda: retry_until_available(lambda: subscription.receive(1, 0)))

    proxy.delay_traffic()
    with pytest.raises(Unavailable):
        subscription.receive(1, 0)
    proxy.resume_traffic()

    later = []
    wait_until(
        lambda: (
            later.extend(retry_until_available(lambda: subscription.receive(1, 0)))
            or len(later) > 1
        )
    )
    bodies = [delivery.body for delivery in (held, *later)]
    assert (bodies if ordered else sorted(bodies)) == [b"1", b"2", b"3"]


def test_an_unresponsive_connection_is_detected_and_replaced(harness, proxy):
    inlet = harness.declare()
    adapter = harness.create_adapter(proxy.route_url(harness.url), timeout=1)
    subscription = retry_until_available(lambda: harness.subscribe(inlet, adapter=adapter))
    proxy.drop_traffic()
    with pytest.raises(Unavailable):
        subscription.receive(1, 0.1)
    proxy.resume_traffic()

    harness.send(inlet, b"x")
    assert (
        wait_until(lambda: retry_until_available(lambda: subscription.receive(1, 0.1)))[0].body
        == b"x"
    )


def test_the_primary_is_found_among_several_hosts(harness, server, proxy):
    proxy.close_connections()
    with Redis(args=["--replicaof", "127.0.0.1", str(server.port)]) as replica:
        url = f"redis://{format_authority(proxy.port, replica.port, server.port)}/3"
        inlet = assert_round_trip(harness, harness.create_adapter(url))
    assert inlet.channel.name in server.run_cli("-n", "3", "keys", "*")


def test_a_server_that_does_not_offer_hello_is_usable(harness):
    with Redis(args=["--rename-command", "HELLO", "HIDDEN"]) as server:
        assert_round_trip(harness, harness.create_adapter(server.url))


def test_a_cluster_is_followed_when_a_slot_moves(harness):
    with RedisCluster() as cluster:
        with pytest.raises(ConfigError, match="cluster=true"):
            harness.declare(adapter=harness.create_adapter(cluster.url))
        adapter = harness.create_adapter(f"{cluster.nodes[0].url}?cluster=true")
        for ordered in (False, True) * 4:
            assert_round_trip(harness, adapter, ordered=ordered)
        assert len(adapter.store().claim("scope", list("abcdefgh"), "me", 60)) == 8
        cluster.nodes[0].run_cli("-c", "xadd", "events", "*", "body", "x")
        existing = harness.declare(adapter=adapter, address="events")
        assert (
            harness.receive_deliveries(harness.subscribe(existing, adapter=adapter), 1)[0].body
            == b"x"
        )

        inlet = harness.declare(adapter=adapter)
        harness.send(inlet, b"before", adapter=adapter)
        subscription = harness.subscribe(inlet, adapter=adapter)
        deliveries = harness.receive_deliveries(subscription, 1)
        slot = str(key_slot(inlet.channel.name.encode()))
        keys_at = {
            n: n.run_cli("cluster", "getkeysinslot", slot, "99").split() for n in cluster.nodes
        }
        _, target, source = sorted(cluster.nodes, key=lambda node: len(keys_at[node]))
        target_id = target.run_cli("cluster", "myid").strip()
        target.run_cli(
            "cluster", "setslot", slot, "importing", source.run_cli("cluster", "myid").strip()
        )
        source.run_cli("cluster", "setslot", slot, "migrating", target_id)
        source.run_cli(
            "migrate", "127.0.0.1", str(target.port), "", "0", "60000", "keys", *keys_at[source]
        )
        harness.send(inlet, b"during", adapter=adapter)
        for node in (target, source):
            node.run_cli("cluster", "setslot", slot, "node", target_id)
        harness.send(inlet, b"after", adapter=adapter)

        assert subscription.ack(deliveries) == {}
        assert [delivery.body for delivery in harness.receive_deliveries(subscription, 2)] == [
            b"during",
            b"after",
        ]


def test_sentinels_lead_to_the_new_primary_with_every_replicated_send(harness):
    with RedisSentinel() as service:
        for options, advice in (("", "sentinel=NAME"), ("?sentinel=other", "no service 'other'")):
            with pytest.raises(ConfigError, match=advice):
                harness.declare(adapter=harness.create_adapter(service.url + options))
        url = f"{service.url}?sentinel={service.service}"
        replicated_adapter, adapter = (
            harness.create_adapter(f"{url}&replicas=1"),
            harness.create_adapter(url),
        )
        inlet = harness.declare(adapter=adapter)
        subscription = harness.subscribe(inlet, adapter=adapter)
        harness.send(inlet, b"before", adapter=replicated_adapter)

        service.master.kill()
        retry_until_available(lambda: harness.send(inlet, b"after", adapter=adapter))

        assert [delivery.body for delivery in harness.receive_deliveries(subscription, 2)] == [
            b"before",
            b"after",
        ]

        def get_replication_error():
            with pytest.raises(Unavailable) as failure:
                replicated_adapter.send(inlet.channel, [Record(b"alone")], 1)
            return "only 0 of 1 replicas" in str(failure.value) and failure.value

        assert wait_until(get_replication_error).maybe_sent


def test_tls_checks_the_certificates_of_both_ends(harness):
    with Redis(client_certs=True) as server:
        trust = f"ca_file={server.tls.ca}"
        identity = f"cert_file={server.tls.client_cert}&key_file={server.tls.client_key}"
        assert_round_trip(harness, harness.create_adapter(f"{server.url}?{trust}&{identity}"))

        with pytest.raises(ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
            harness.declare(adapter=harness.create_adapter(f"{server.url}?{identity}"))
        # The server's alert races with its closing of the connection.
        with pytest.raises(ConfigError, match="certificate required"):
            retry_until_available(
                lambda: harness.declare(adapter=harness.create_adapter(f"{server.url}?{trust}"))
            )

        misnamed = ("tls-cert-file", server.tls.client_cert, "tls-key-file", server.tls.client_key)
        server.run_cli("config", "set", *map(str, misnamed))
        with pytest.raises(ConfigError, match="mismatch"):
            harness.declare(adapter=harness.create_adapter(f"{server.url}?{trust}&{identity}"))


def test_the_planned_permissions_are_enough_and_others_are_reported(harness, native, server):
    def connect_as(name, *rules):
        native.execute_command("ACL", "SETUSER", name, "on", f">{SECRET}", *rules)
        return harness.create_adapter(
            f"redis://{format_authority(server.port, username=name, password=SECRET)}"
        )

    commands = harness.adapter.plan(Channel("any"), []).permissions[-1].split()
    adapter = connect_as("worker", "~mqkit:*", *commands)
    for ordered in (False, True):
        adapter.delete(assert_round_trip(harness, adapter, ordered=ordered).channel, [])
    assert adapter.store().claim("scope", ["key"], "me", 60) == [0]

    for rules in (["~other:*", *commands], ["~mqkit:*", *commands, "-xgroup"]):
        with pytest.raises(ConfigError, match="grant the user"):
            harness.declare(adapter=connect_as(f"limited{len(rules)}", *rules))


def test_a_wrong_password_is_reported_and_shown_nowhere(harness, caplog):
    caplog.set_level(logging.DEBUG)
    with Redis(password="right") as server:
        provider = redis.UsernamePasswordCredentialProvider(password="right")
        harness.declare(
            adapter=harness.create_adapter(
                f"redis://{format_authority(server.port)}", credential_provider=provider
            )
        )
        for password in (None, SECRET):
            adapter = harness.create_adapter(
                f"redis://{format_authority(server.port, password=password)}"
            )
            with pytest.raises(ConfigError, match="user name and password") as refused:
                harness.declare(adapter=adapter)

    assert refused.value.__context__ is None
    shown = "".join(traceback.format_exception(refused.value)) + caplog.text + repr(adapter.url)
    assert "made-up" not in shown


@pytest.mark.parametrize(
    ("rest", "client_options", "advice"),
    [
        (",a..b", {}, "not a host name"),
        ("/queue", {}, "database number"),
        ("/1?cluster=true", {}, "only database 0"),
        ("?cluster=maybe", {}, "cluster"),
        ("?cluster=true&sentinel=main", {}, "not both"),
        ("?ca_file=ca.pem", {}, "rediss://"),
        ("", {"retry_on_timeout": True}, "no client option 'retry_on_timeout'"),
        ("", {"password": "x", "credential_provider": object()}, "refuses"),
    ],
)
def test_a_bad_option_is_refused_before_connecting(harness, rest, client_options, advice):
    with pytest.raises(ConfigError, match=advice):
        harness.create_adapter(harness.url + rest, **client_options)


@pytest.mark.parametrize("flavour", ["redis-7", "redis-8", "valkey"])
def test_leases_delays_and_counts_survive_a_restart(harness, flavour):
    with Redis(flavour, aof=True) as server:
        adapter = harness.create_adapter(server.url)
        inlet = Inlet(Channel("kept"))
        adapter.declare(inlet.channel, [inlet])
        harness.send(inlet, b"saved", b"held", b"acked", b"ready", adapter=adapter)
        harness.send(inlet, b"delayed", adapter=adapter, delay=3600)
        subscription = harness.subscribe(inlet, adapter=adapter)
        subscription.ack(harness.receive_deliveries(subscription, 1))
        server.run_cli("bgrewriteaof")
        wait_until(lambda: "aof_rewrite_in_progress:0" in server.run_cli("info", "persistence"))
        held = harness.receive_deliveries(subscription, 1)
        subscription.ack(harness.receive_deliveries(subscription, 1))
        server.kill()
        server.start()

        assert retry_until_available(lambda: adapter.stats(inlet)) == Stats(1, 1, 1, 0)
        assert subscription.ack(held) == {}
        assert harness.receive_deliveries(subscription, 1)[0].body == b"ready"
