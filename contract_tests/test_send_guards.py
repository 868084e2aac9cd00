"""Delayed bare sends and blob pruning, which are allowed only if the broker makes them safe."""

import pytest

import mqkit


@pytest.mark.proves(10)
def test_a_delay_on_a_destination_without_envelopes_is_native_or_refused(harness):
    queue = harness.create_queue(envelope=False)
    producer = harness.create_producer(queue)
    if harness.broker.limits(queue).max_send_delay < 600:
        with pytest.raises(mqkit.ConfigError, match="envelope=False"):
            producer.send(1, delay=600)
    else:
        producer.send(1, delay=600)
        harness.wait_for_stats(queue, ready=0, delayed=1)


@pytest.mark.proves(9, "large payloads")
def test_a_blob_is_kept_until_its_message_is_acked(harness, tmp_path):
    broker, queue = harness.connect_broker(blobs=tmp_path / "blobs"), harness.create_queue()
    harness.send_batch(queue, [bytes(broker.limits(queue).max_bytes)], broker)
    assert broker.prune_blobs(queue, older_than=0) == 0
    with broker.consumer(queue) as consumer:
        message = next(iter(consumer))
        assert broker.prune_blobs(queue, older_than=0) == 0
        message.ack()
    harness.wait_for_stats(queue, ready=0, in_flight=0)
    is_countable = broker.stats(queue).in_flight is not None
    assert broker.prune_blobs(queue, older_than=0, dry_run=True) == int(is_countable)
    broker.delete(queue)
    assert list(tmp_path.glob("blobs/*/*")) == []
