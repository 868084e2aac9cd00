"""Producers and consumers during network faults, broker outages and store outages."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import mqkit
from contract_tests.brokers import Kafka, Proxy, Redis
from contract_tests.faults.fault_target import add_url_timeout
from contract_tests.faults.injected_bugs import load_adapter_class
from contract_tests.waiting import TEST_TIMEOUT, stays_true, wait_until

BROKERS = ["redis", "rabbitmq", "kafka", "sqs", "pubsub"]
SEND_TIMEOUT = 2
LEASE = 4


@pytest.fixture(scope="module")
def proxied_kafka():
    """A private Kafka that advertises its proxy's port. Clients would bypass any other proxy."""
    server = Kafka()
    with Proxy(server.port) as proxy:
        server.advertised_port = proxy.port
        with server:
            yield server.url, proxy


class ProxiedQueue:
    """A queue, and a connection through `proxy` with a timeout of `SEND_TIMEOUT` seconds."""

    def __init__(self, url, proxy, harness, cleanup):
        self.proxy, self.harness = proxy, harness
        # On Kafka a fault affects every connection, so each admin call uses a new one.
        self.queue = harness.delete_after_test(
            mqkit.Queue("jobs", partitions=2), harness.connect_broker()
        )
        harness.connect_broker().declare(self.queue)
        proxy_url = add_url_timeout(proxy.route_url(url), SEND_TIMEOUT)
        self.broker = cleanup.enter_context(mqkit.connect(proxy_url, **harness.options))
        cleanup.callback(proxy.resume_traffic)

    def assert_new_messages_handled(self, recorder, label):
        """Send 10 messages prefixed with `label`, and wait until `recorder` has handled them."""
        payloads = {f"{label}-{index}" for index in range(10)}
        for payload in payloads:
            wait_until(lambda payload=payload: self.send_payload(payload) == "sent")
        wait_until(
            lambda: payloads <= set(recorder.succeeded_payloads),
            lambda: f"the messages sent {label} were not all handled",
        )

    def send_payload(self, payload):
        """Send `payload`, and return its status: "sent", "refused" or "unknown"."""
        try:
            self.broker.producer(self.queue).send(payload)
        except mqkit.Unavailable as error:
            return "unknown" if error.maybe_sent else "refused"
        return "sent"


@pytest.fixture(params=BROKERS)
def proxied(request, get_server_url, create_harness, cleanup):
    if request.param == "kafka":
        url, proxy = request.getfixturevalue("proxied_kafka")
    else:
        url = get_server_url(request.param)
        proxy = cleanup.enter_context(Proxy(int(url.rpartition(":")[2])))
    return ProxiedQueue(url, proxy, create_harness(url), cleanup)


def call_with_timeout(function):
    """Return `function()`, or raise `TimeoutError` after `TEST_TIMEOUT` seconds."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function).result(TEST_TIMEOUT)
    finally:
        pool.shutdown(wait=False)


def is_log_rate_bounded(caplog, seconds):
    """Whether, for `seconds`, the log stays within 8 records plus 4 per elapsed minute.

    Each background task may log once a minute, regardless of how often it fails.
    """
    start_time = time.monotonic()
    caplog.clear()
    return stays_true(
        lambda: len(caplog.records) <= 4 * (2 + (time.monotonic() - start_time) // 60), seconds
    )


def test_consumer_recovers_from_startup_outage_disconnects_and_dropped_traffic(
    proxied, caplog, monkeypatch
):
    adapter_class = load_adapter_class(proxied.harness.url)
    open_subscriptions, pending_cuts = set(), [proxied.proxy.close_connections]
    subscribe = adapter_class.subscribe

    def subscribe_and_track(self, inlet, terms):
        if pending_cuts:  # On the first call, disconnect between declare and subscribe.
            pending_cuts.pop()()
        subscription = subscribe(self, inlet, terms)
        open_subscriptions.add(subscription)
        close = subscription.close
        subscription.close = lambda: (close(), open_subscriptions.discard(subscription))
        return subscription

    monkeypatch.setattr(adapter_class, "subscribe", subscribe_and_track)
    caplog.set_level(logging.INFO)
    proxied.proxy.close_connections()
    recorder = proxied.harness.start_consumer(proxied.queue, broker=proxied.broker, lease=LEASE)
    assert is_log_rate_bounded(caplog, 3), caplog.text

    proxied.proxy.resume_traffic()
    wait_until(lambda: not pending_cuts)
    for _ in range(3):
        proxied.proxy.close_connections()
        time.sleep(0.2)
        proxied.proxy.resume_traffic()
        time.sleep(0.5)
    proxied.assert_new_messages_handled(recorder, "after disconnects")

    proxied.proxy.drop_traffic()
    proxied.proxy.resume_traffic()  # Existing connections continue to drop all traffic.
    proxied.assert_new_messages_handled(recorder, "after dropped traffic")
    assert len(open_subscriptions) <= 1

    proxied.proxy.drop_traffic()
    call_with_timeout(lambda: proxied.harness.stop_consumers(recorder, grace=0))


def test_sends_during_network_faults_return_an_accurate_status(proxied):
    outcomes, indexes = {}, count()

    def send_next():
        index = next(indexes)
        outcomes[index] = call_with_timeout(lambda: proxied.send_payload(index))
        return outcomes[index]

    for start_fault in (
        proxied.proxy.close_connections,
        proxied.proxy.delay_traffic,
        proxied.proxy.drop_traffic,
    ):
        wait_until(lambda: send_next() == "sent")
        start_fault()
        assert "sent" not in (send_next(), send_next())
        proxied.proxy.resume_traffic()
    wait_until(lambda: send_next() == "sent")

    proxied.proxy.drop_traffic()
    producer = proxied.broker.producer(proxied.queue)
    unconfirmed = producer.send_nowait("unconfirmed")
    with pytest.raises(mqkit.Unavailable):
        call_with_timeout(producer.close)
    assert isinstance(unconfirmed.exception(0), mqkit.Unavailable)
    call_with_timeout(proxied.broker.close)

    proxied.proxy.resume_traffic()
    recorder = proxied.harness.start_consumer(proxied.queue)
    confirmed = {index for index, outcome in outcomes.items() if outcome == "sent"}
    wait_until(
        lambda: confirmed <= set(recorder.succeeded_payloads), "a confirmed send was not stored"
    )
    assert stays_true(lambda: "refused" not in map(outcomes.get, recorder.succeeded_payloads))


def test_send_nowait_blocks_when_its_buffer_fills_during_an_outage(
    get_server_url, create_harness, cleanup
):
    url = get_server_url("redis")
    proxy = cleanup.enter_context(Proxy(int(url.rpartition(":")[2])))
    proxied = ProxiedQueue(url, proxy, create_harness(url), cleanup)
    producer, futures, megabyte = proxied.broker.producer(proxied.queue), [], bytes(1 << 20)

    def send_80_megabytes():
        for _ in range(80):
            futures.append(producer.send_nowait(megabyte, timeout=TEST_TIMEOUT))

    proxy.close_connections()
    sender_future = cleanup.enter_context(ThreadPoolExecutor(1)).submit(send_80_megabytes)
    wait_until(lambda: len(futures) >= 40)
    assert stays_true(lambda: len(futures) <= 64)
    proxy.resume_traffic()
    sender_future.result()
    # A send in flight during the disconnect may be unknown. None is dropped to free buffer space.
    assert all(not (error := f.exception(TEST_TIMEOUT)) or error.maybe_sent for f in futures)


def test_no_handler_runs_during_a_store_outage_and_each_key_runs_once_afterwards(
    get_server_url, create_harness, cleanup, caplog
):
    store = cleanup.enter_context(Redis(aof=True))
    harness = create_harness(get_server_url("memory"))
    queue = harness.create_queue(dedupe=True)
    recorder = harness.start_consumer(
        queue, broker=harness.connect_broker(store=store.url), retry=mqkit.Retry(attempts=1)
    )

    def send_keys(*keys):
        harness.send_batch(queue, [mqkit.Outgoing(key, idempotency_key=key) for key in keys])

    send_keys("before")
    recorder.wait_for_successes(1)
    harness.wait_for_stats(queue, ready=0, in_flight=0)
    store.kill()
    send_keys("before", "during", "during", "also during")
    assert is_log_rate_bounded(caplog, 2), caplog.text
    assert recorder.started_payloads == ["before"]

    store.start()
    harness.wait_for_stats(queue, ready=0, in_flight=0, delayed=0, dead=0)
    assert sorted(recorder.started_payloads) == ["also during", "before", "during"]
    assert {run.attempt for run in recorder.runs} == {1}
