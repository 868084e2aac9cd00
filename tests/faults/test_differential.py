"""Differential test: the same operations give the same results on a real and a memory broker."""

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import asdict
from itertools import count
from secrets import token_hex

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mqkit
from contract_tests.broker_harness import BrokerHarness
from contract_tests.waiting import wait_until

QUEUE_OPTIONS = {"plain": {}, "ordered": {"ordered": True}, "dedupe": {"dedupe": True}}
RETRY = mqkit.Retry(delays=[0, 0.05])

texts = st.text(max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
BEHAVIORS = ["succeed", "fail_once", "fail_always", "reject"]
message_specs = st.fixed_dictionaries(
    {
        "payload": values | st.binary(max_size=8),
        "key": st.sampled_from(["a", "b", "ключ 1"]),
        "headers": st.dictionaries(st.sampled_from(["x", "X-Trace", "é"]), texts, max_size=2),
        "behavior": st.sampled_from(BEHAVIORS),
    }
)


class BrokerUnderTest:
    """One broker's queue, its consumer and the recorded handler runs."""

    def __init__(self, url, queue_kind):
        self.harness = BrokerHarness(
            url, f"diff-{token_hex(5)}", f"memory://{token_hex(5)}", properties=[]
        )
        self.queue = self.harness.create_queue(**QUEUE_OPTIONS[queue_kind])
        self.harness.broker.declare(self.queue)
        self.dead_letters = self.harness.broker.dead_letters(self.queue)
        self.consumer = None
        self.fixed_ids = set()
        """Messages for which the handler succeeds, regardless of their "behavior" header."""
        self.runs = []

    def close(self):
        self.harness.close()

    def start_consumer(self):
        self.consumer = self.consumer or self.harness.start_consumer(
            self.queue, self.handle_message, retry=RETRY, concurrency=3
        )

    def stop_consumer(self):
        self.harness.stop_consumers(self.consumer)
        self.consumer = None

    def handle_message(self, message):
        id, headers = message.idempotency_key, sorted(message.headers.items())
        run = (id, message.attempt, repr(message.payload), repr(headers), message.type)
        self.runs.append((message.key, run))
        behavior = "succeed" if id in self.fixed_ids else message.headers["behavior"]
        if behavior == "reject":
            raise mqkit.Reject("injected rejection")
        if behavior == "fail_always" or (behavior == "fail_once" and message.attempt == 1):
            raise ValueError(id)

    def send_messages(self, messages):
        """Return the message ids, or each message's status and error type if the batch fails."""
        try:
            return [receipt.id for receipt in self.harness.send_batch(self.queue, messages)]
        except mqkit.BatchError as error:
            return [(outcome.status, type(outcome.error)) for outcome in error.outcomes]

    def group_runs_by_key(self):
        by_key = defaultdict(list)
        for key, run in self.runs:
            by_key[key].append(run)
        return by_key if self.queue.ordered else {k: Counter(v) for k, v in by_key.items()}

    def read_dead_letters(self, limit):
        return {
            letter.id: (letter.reason, letter.error, letter.attempts, repr(letter.message.payload))
            for letter in self.dead_letters.list(limit=limit)
        }


class DifferentialTest(RuleBasedStateMachine):
    """Applies each rule to `model` (the memory broker) and `real`, and compares the results.

    The model's stats are exact, so they determine when the queue is drained. The real broker must
    then reach the same state.
    """

    def __init__(self, model, real):
        super().__init__()
        self.brokers = self.model, self.real = model, real
        self.indexes = count()
        self.successful_messages = []
        self.is_drained = True

    def assert_same_result(self, operation):
        expected, actual = map(operation, self.brokers)
        assert actual == expected

    def build_message(self, payload, key, headers, behavior, **options):
        id = f"m{next(self.indexes)}"
        options |= {"key": key, "headers": headers | {"behavior": behavior}}
        if behavior == "succeed":
            self.successful_messages.append((id, payload, options))
        return mqkit.Outgoing(payload, id=id, **options)

    def send_messages(self, messages):
        self.is_drained = False
        self.assert_same_result(lambda broker: broker.send_messages(messages))

    @initialize(spec=message_specs)
    def send_one_message_per_behavior(self, spec):
        self.send_messages(
            [self.build_message(**spec | {"behavior": behavior}) for behavior in BEHAVIORS]
        )

    @rule(batch=st.lists(message_specs, min_size=1, max_size=12), include_invalid=st.booleans())
    def send_batch(self, batch, include_invalid):
        invalid = [mqkit.Outgoing(object(), key="invalid")] * include_invalid
        self.send_messages([*(self.build_message(**spec) for spec in batch), *invalid])

    @rule(spec=message_specs)
    def send_with_delay(self, spec):
        self.send_messages([self.build_message(**spec | {"behavior": "fail_once"}, delay=0.2)])

    @precondition(lambda self: self.successful_messages)
    @rule(index=st.integers(0, 99))
    def send_duplicate(self, index):
        id, payload, options = self.successful_messages[index % len(self.successful_messages)]
        self.send_messages([mqkit.Outgoing(payload, id=id, **options)])

    @rule()
    def drain_queues(self):
        model, real = self.brokers
        for broker in self.brokers:
            broker.start_consumer()
        if self.is_drained:
            return
        model.harness.wait_for_stats(model.queue, ready=0, in_flight=0, delayed=0)
        wait_until(
            lambda: len(real.runs) >= len(model.runs),
            lambda: f"runs: {real.runs}, expected: {model.runs}",
        )
        self.assert_same_result(BrokerUnderTest.group_runs_by_key)
        real.harness.wait_for_stats(real.queue, **asdict(model.harness.broker.stats(model.queue)))
        if expected := model.read_dead_letters(None):
            wait_until(
                lambda: real.read_dead_letters(len(expected)) == expected,
                lambda: f"dead letters: {real.read_dead_letters(None)}, expected: {expected}",
            )
        self.is_drained = True

    @rule()
    def stop_consumers(self):
        self.drain_queues()
        for broker in self.brokers:
            broker.stop_consumer()

    @rule(index=st.integers(0, 99), action=st.sampled_from(["redrive", "fix_and_redrive", "purge"]))
    def redrive_or_purge_dead_letter(self, index, action):
        self.drain_queues()
        dead_ids = sorted(self.model.read_dead_letters(None)) or ["none"]
        id = dead_ids[index % len(dead_ids)]
        if action == "purge":
            self.assert_same_result(lambda broker: broker.dead_letters.purge(ids=[id]))
        else:
            for broker in self.brokers:
                broker.fixed_ids.update([id] if action == "fix_and_redrive" else [])
            self.assert_same_result(lambda broker: broker.dead_letters.redrive(ids=[id]))
        self.is_drained = False
        self.drain_queues()

    def teardown(self):
        with closing(self.model), closing(self.real):
            self.stop_consumers()
            self.assert_same_result(lambda broker: broker.read_dead_letters(None))
            self.assert_same_result(BrokerUnderTest.group_runs_by_key)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("queue_kind", QUEUE_OPTIONS)
@pytest.mark.parametrize("broker", ["sqlite", "redis", "rabbitmq", "kafka", "sqs", "pubsub"])
def test_real_broker_matches_the_memory_broker(broker, queue_kind, get_server_url):
    url = get_server_url(broker)

    @seed(list(QUEUE_OPTIONS).index(queue_kind))
    def create_state_machine():
        return DifferentialTest(
            BrokerUnderTest(get_server_url("memory"), queue_kind), BrokerUnderTest(url, queue_kind)
        )

    short_run_settings = settings(
        max_examples=2,
        stateful_step_count=12,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(create_state_machine, settings=short_run_settings)
