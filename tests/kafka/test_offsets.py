"""A partition's state, and its encoding in offset metadata. No broker is involved."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mqkit.adapter import Delivery
from mqkit_kafka.offset_state import DONE, OffsetState
from mqkit_kafka.partition import Partition


def add_offsets(partition, offsets):
    if offsets:
        partition.add_fetched([Delivery(b"", offset, source=partition) for offset in offsets], 0)


def commit_and_parse(partition, *, reservation_size=1, final=False):
    """Commit, and return the state as the next owner would read it."""
    partition.plan_reservation(reservation_size, 0)
    state = partition.get_offset_state(final=final)
    partition.reserved = partition.planned
    assert len(state.metadata) <= 4096
    return OffsetState.from_commit(state.offset, state.metadata)


def test_the_metadata_format_is_stable():
    state = OffsetState({10: 2, 11: DONE, 51: 1, 67: 0})

    assert (state.offset, state.metadata) == (10, "mqkit/1 1:2 40:-1 16:1")
    parsed = OffsetState.from_commit(10, "mqkit/1 1:2 40:-1 16:1")
    states = [parsed.get_state(offset) for offset in (9, 10, 11, 50, 51, 66, 67)]
    assert states == [DONE, 2, DONE, DONE, 1, 1, 0]
    assert parsed.count_remaining(0, 70) == 20


@pytest.mark.parametrize(
    "metadata", [None, "", "host-7", "mqkit/2 5:-1", "mqkit/1 -5:-1", "mqkit/1 x"]
)
def test_foreign_metadata_skips_no_record(metadata):
    assert OffsetState.from_commit(7, metadata).count_remaining(0, 20) == 13


def test_an_early_record_in_flight_keeps_no_state_for_later_acked_records():
    partition = Partition("jobs", 0, OffsetState.from_commit(0, None))
    for start in range(0, 50_000, 1000):
        add_offsets(partition, range(start, start + 1000))
        commit_and_parse(partition, reservation_size=1000)
        for delivery in partition.take_deliveries(1000):
            if delivery.handle:
                del partition.in_flight[delivery.handle]

    assert (list(partition.in_flight), len(partition.ready)) == ([0], 0)
    assert commit_and_parse(partition, final=True).metadata == "mqkit/1 1:1 49999:-1"


def test_acks_that_exceed_the_metadata_limit_are_redelivered_and_none_is_skipped():
    first = 10**15
    partition = Partition("jobs", 0, OffsetState.from_commit(first, None))
    offsets = range(first, first + 4000 * 10**6, 10**6)
    add_offsets(partition, offsets)
    commit_and_parse(partition, reservation_size=4000)
    partition.take_deliveries(4000)

    state = commit_and_parse(partition)

    assert {state.get_state(offset) for offset in offsets} == {1}
    assert state.get_state(first + 1) == DONE


range_texts = st.builds("{}:{}".format, st.integers(-1, 10**19), st.integers(-2, 10**10)) | (
    st.builds("{}:{}".format, st.integers(1, 5), st.integers(-1, 2))
)
metadata_texts = st.text() | st.lists(range_texts, max_size=300).map(
    lambda ranges: " ".join(["mqkit/1", *ranges])
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(-1001, 2**62), metadata_texts)
@example(10**18, "")
@example(0, "mqkit/1 1:999999999")
@example(0, "mqkit/1" + " 999999999999999999:-1" * 10)
@example(0, "mqkit/1" + " 999999999999999999:1" * 2)
@example(0, "mqkit/1" + " 9999999:999999998 9999999:999999997" * 113)
def test_any_metadata_gives_a_state_that_can_be_committed_and_read_back(offset, metadata):
    parsed = OffsetState.from_commit(offset, metadata)
    partition = Partition("jobs", 0, parsed)
    partition.plan_reservation(1, 0)

    state = partition.get_offset_state(final=False)

    assert max(offset, 0) <= state.offset < 2**63
    assert len(state.metadata) <= 4096
    assert OffsetState.from_commit(state.offset, state.metadata).metadata == state.metadata


operations = st.tuples(
    st.sampled_from(["fetch", "commit", "take", "take", "ack", "ack", "release", "crash", "leave"]),
    st.integers(1, 8),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 40), min_size=1), st.lists(operations, min_size=20, max_size=80))
def test_no_history_skips_an_unacked_record_or_hides_a_crash(log, history):
    stored = OffsetState.from_commit(0, None)
    partition = Partition("jobs", 0, stored)
    acked, crashes = set(), dict.fromkeys(log, 0)

    for action, number in history:
        in_flight = sorted(partition.in_flight)
        if action == "fetch":
            add_offsets(partition, sorted(o for o in log if o >= partition.fetched)[:number])
        elif action == "commit":
            stored = commit_and_parse(partition, reservation_size=number)
            assert all(stored.get_state(offset) == DONE for offset in acked)
        elif action == "take":
            for delivery in partition.take_deliveries(number):
                assert delivery.handle not in acked
                assert delivery.redeliveries >= crashes[delivery.handle]
        elif action == "ack" and in_flight:
            acked.add(partition.in_flight.pop(in_flight[number % len(in_flight)]).handle)
        elif action == "release" and in_flight:
            partition.release(in_flight[number % len(in_flight)])
        elif action in ("crash", "leave"):
            if action == "leave":
                stored = commit_and_parse(partition, final=True)
            for offset in in_flight:
                crashes[offset] += 1
            acked = {offset for offset in acked if stored.get_state(offset) == DONE}
            partition = Partition("jobs", 0, stored)
        assert all(stored.get_state(offset) != DONE for offset in log - acked)
