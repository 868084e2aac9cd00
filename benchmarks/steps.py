"""The timed steps, shared by all libraries. As a script, it serves JSON requests from stdin."""

import gc
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from typing import Any

from benchmarks.clients.base import Client
from benchmarks.handler_counter import Checkpoint, HandlerCounter
from benchmarks.run_config import Payload, RunConfig

Metrics = dict[str, float]


def measure_send(client: Client, method: str) -> Metrics:
    """Time the client's `method`, after an untimed warm-up that opens the connections."""
    payloads = _prepare_payloads(client)
    warmup_count = min(len(payloads) // 5, 500)
    warmup_payloads, timed_payloads = payloads[:warmup_count], payloads[warmup_count:]
    if warmup_payloads:
        getattr(client, method)(warmup_payloads)
    start_time = time.monotonic()
    getattr(client, method)(timed_payloads)
    return {"rate": len(timed_payloads) / (time.monotonic() - start_time)}


def measure_drain(client: Client) -> Metrics:
    """Time the last four fifths of a backlog, which excludes connecting and joining a group.

    By then each library has as many acks outstanding as it has at the last message.
    """
    count = client.config.message_count * client.deliveries_per_message
    counter = HandlerCounter(count, warmup_count=count // 5)
    initial = Checkpoint(0, time.monotonic(), time.process_time())
    client.start(counter)
    end = counter.wait_until_done()
    _verify_run(client, counter)
    start = [initial, *counter.checkpoints][-2]  # In a short run, one batch may hold every message.
    timed_count = end.handled_count - start.handled_count
    first = counter.checkpoints[0]
    return {
        "rate": timed_count / (end.wall_time - start.wall_time),
        "cpu": (end.cpu_time - start.cpu_time) / timed_count * 1e6,
        "total_cpu": (time.process_time() - first.cpu_time) / count * 1e6,
        "first_message_time": first.wall_time,
    }


def measure_round_trip(client: Client) -> Metrics:
    """Time a bulk send to a running consumer, until the last handler call."""
    payloads = _prepare_payloads(client)
    counter = HandlerCounter(1)
    client.start(counter)
    client.send_bulk(payloads[:1])
    counter.wait_until_done()
    counter.set_expected_count(len(payloads))
    start_time = time.monotonic()
    client.send_bulk(payloads[1:])
    end = counter.wait_until_done()
    _verify_run(client, counter)
    return {"rate": (len(payloads) - 1) / (end.wall_time - start_time)}


def measure_latency(client: Client) -> Metrics:
    """Time each message from just before its send to its handler, on an idle consumer."""
    counter = HandlerCounter(1)
    client.start(counter)
    send_times: list[float] = []
    latencies: list[float] = []

    def record_send_time(payload: Payload) -> Iterator[Payload]:
        send_times.append(time.monotonic())  # A generator, so this runs on the sending thread.
        yield payload

    for payload in _prepare_payloads(client):
        counter.set_expected_count(len(latencies) + 1)
        client.send_each(record_send_time(payload))
        latencies.append(counter.wait_until_done().wall_time - send_times[-1])
        time.sleep(0.002)
    _verify_run(client, counter)
    median = statistics.median(latencies[len(latencies) // 5 :])
    return {"latency": median * 1e6, "rate": 1 / (median + 0.002)}


def measure_idle(client: Client, seconds: float) -> Metrics:
    """Measure CPU use for `seconds`, after one message has shown that the consumer runs."""
    counter = HandlerCounter(client.config.message_count)
    client.start(counter)
    counter.wait_until_done()
    time.sleep(min(1, seconds))
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    time.sleep(seconds)
    cpu_seconds = time.process_time() - start_cpu_time
    return {"idle_cpu": cpu_seconds / seconds * 100, "start": start_time, "end": time.monotonic()}


TIMED_STEPS: dict[str, Any] = {
    "send": measure_send,
    "drain": measure_drain,
    "round_trip": measure_round_trip,
    "latency": measure_latency,
    "idle": measure_idle,
}


def run_step(client_module: str, step: str, config: RunConfig, *arguments: Any) -> Any:
    """Run a timed `step` on a new client, or else call the function `step` of `client_module`."""
    module = import_module(f"benchmarks.clients.{client_module}")
    if step not in TIMED_STEPS:
        return getattr(module, step)(config)
    with closing(module.create_client(config)) as client:
        try:
            return TIMED_STEPS[step](client, *arguments)
        finally:
            gc.unfreeze()


def _prepare_payloads(client: Client) -> list[Payload]:
    payloads = client.create_payloads()
    gc.freeze()  # Keeps garbage collection of the benchmark's own data out of the timing.
    return payloads


def _verify_run(client: Client, counter: HandlerCounter) -> None:
    time.sleep(0.1)  # Some libraries stop without waiting for their in-flight acks.
    counter.check_all_handled(client.config.message_count)


def serve_requests() -> None:
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Redirects a library's own output to the log.
    for line in sys.stdin:
        client_module, step, config, arguments = json.loads(line)
        try:
            response = {"result": run_step(client_module, step, RunConfig(**config), *arguments)}
        except Exception as error:
            traceback.print_exc()
            response = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(response), file=responses)


if __name__ == "__main__":
    serve_requests()
