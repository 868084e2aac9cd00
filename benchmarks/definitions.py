"""The benchmark definitions: what each row measures, its reference and its target ratios."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.run_config import RunConfig

UNITS = {
    "rate": "msg/s",
    "fill_rate": "msg/s",
    "cpu": "µs of CPU a message",
    "total_cpu": "µs of CPU a message",
    "latency": "µs",
    "ms": "ms",
    "idle_cpu": "% of a core",
    "requests": "requests a minute",
}
NO_BROKER = "python"
PEERS = "peers"

SERVER_BROKERS = ("redis", "rabbitmq", "kafka")
CLOUD_BROKERS = ("sqs", "pubsub")


@dataclass(frozen=True)
class RunSpec:
    """What to run. Benchmarks with equal specs share their runs."""

    kind: str
    config: RunConfig = field(default_factory=RunConfig)
    """A nonzero `message_count` fixes the size of a run. Otherwise `--seconds` determines it."""
    single_run: bool = False


@dataclass(frozen=True)
class Benchmark:
    name: str
    spec: RunSpec
    targets: Mapping[str, float | None]
    """The target ratio, or None, for each broker on which the benchmark runs by default."""
    reference: str | float | None = PEERS
    """What mqkit is compared with: `PEERS`, another benchmark's name, an ideal value, or None."""
    metric: str = "rate"
    excluded_peer: str | None = None
    """A peer that the ratio ignores."""

    @property
    def higher_is_better(self) -> bool:
        return UNITS[self.metric] == "msg/s"

    def compute_ratio(self, value: float | None, reference_value: float | None) -> float | None:
        """Return a ratio that exceeds 1 if `value` is better, or None if a value is missing."""
        if not value or not reference_value:
            return None
        return value / reference_value if self.higher_is_better else reference_value / value


def map_targets(*brokers: str, target: float | None = None) -> dict[str, float | None]:
    return dict.fromkeys(brokers, target)


def create_drain_spec(variant: str = "", **config: int) -> RunSpec:
    return RunSpec("drain", RunConfig(variant=variant, **config))


def create_feature_benchmarks(
    name: str, targets: Mapping[str, float | None], spec: RunSpec | None = None
) -> list[Benchmark]:
    """Return a feature's bulk send and drain, each compared with its plain counterpart."""
    spec = spec or create_drain_spec(name)
    return [
        Benchmark(f"{name}-send", spec, targets, "plain-send", "fill_rate"),
        Benchmark(f"{name}-drain", spec, targets, "plain-drain"),
    ]


REDIS_ONLY = map_targets("redis")
ALL_SERVERS = map_targets(*SERVER_BROKERS)
ASYNC_CONFIG = RunConfig(variant="async")
IDLE_SPEC = RunSpec("idle", RunConfig(message_count=1), single_run=True)

HEADLINE = [
    Benchmark(
        "send",
        RunSpec("send_each"),
        {"redis": 1.2, "rabbitmq": 0.95, "kafka": 1, "sqs": 0.9, "pubsub": 1, "sqlite": None},
    ),
    Benchmark(
        "bulk-send",
        RunSpec("send_bulk"),
        {"redis": 4, "rabbitmq": 4, "kafka": 1, "sqs": 4, "pubsub": 8, "sqlite": None},
    ),
    Benchmark(
        "bulk-send-other-peers", RunSpec("send_bulk"), {"kafka": 5}, excluded_peer="faststream"
    ),
    Benchmark(
        "drain",
        create_drain_spec(),
        {"redis": 10, "rabbitmq": 3, "kafka": 5, "sqs": 3, "pubsub": None, "sqlite": None},
    ),
    Benchmark("drain-batches", create_drain_spec(batches=True), {"redis": 2}),
    Benchmark("drain-cpu", create_drain_spec(), {"pubsub": 5}, metric="cpu"),
    Benchmark("send-and-handle", RunSpec("round_trip"), {"memory": 3}),
    Benchmark(
        "latency", RunSpec("latency"), map_targets("redis", "rabbitmq", target=1), metric="latency"
    ),
    Benchmark("import", RunSpec("import"), {NO_BROKER: 1}, metric="ms"),
]

WIDTH = [
    Benchmark(
        "send-64-threads", RunSpec("send_concurrently"), map_targets(*SERVER_BROKERS, target=2)
    ),
    Benchmark(
        "send-64-tasks",
        RunSpec("send_concurrently", ASYNC_CONFIG),
        map_targets(*SERVER_BROKERS, target=2),
    ),
    Benchmark(
        "first-message",
        RunSpec("first_message", RunConfig(message_count=1)),
        ALL_SERVERS,
        metric="ms",
    ),
    Benchmark("plain-send", create_drain_spec(), ALL_SERVERS, None, "fill_rate"),
    Benchmark("plain-drain", create_drain_spec(), ALL_SERVERS, None),
    Benchmark("async-single-send", RunSpec("send_each", ASYNC_CONFIG), REDIS_ONLY, "send"),
    Benchmark(
        "nowait-send", RunSpec("send_bulk", RunConfig(variant="nowait")), REDIS_ONLY, "plain-send"
    ),
    *create_feature_benchmarks("async", ALL_SERVERS),
    Benchmark("pull", create_drain_spec("pull"), REDIS_ONLY, "plain-drain"),
    Benchmark("async-pull", create_drain_spec("async pull"), REDIS_ONLY, "plain-drain"),
    Benchmark("batches", create_drain_spec(batches=True), REDIS_ONLY, "plain-drain"),
    Benchmark("async-batches", create_drain_spec("async", batches=True), REDIS_ONLY, "plain-drain"),
    *create_feature_benchmarks("10kb", ALL_SERVERS, create_drain_spec(payload_bytes=10_000)),
    *create_feature_benchmarks("200kb", ALL_SERVERS, create_drain_spec(payload_bytes=200_000)),
    *create_feature_benchmarks("dataclass", REDIS_ONLY),
    *create_feature_benchmarks("pydantic", REDIS_ONLY),
    Benchmark(
        "wait-10ms", create_drain_spec("wait"), map_targets(*SERVER_BROKERS, target=0.9), 10_000
    ),
    Benchmark(
        "async-wait-10ms",
        create_drain_spec("async wait"),
        map_targets(*SERVER_BROKERS, target=0.9),
        10_000,
    ),
    *create_feature_benchmarks("topic", REDIS_ONLY),
    *create_feature_benchmarks("ordered", map_targets(*SERVER_BROKERS, target=0.5)),
    *create_feature_benchmarks("dedupe", map_targets(*SERVER_BROKERS, target=0.5)),
    Benchmark("failures", create_drain_spec("failures"), ALL_SERVERS, "plain-drain"),
    *create_feature_benchmarks("tracing", REDIS_ONLY),
    *create_feature_benchmarks("metrics", REDIS_ONLY),
    *create_feature_benchmarks("max-depth", REDIS_ONLY),
    Benchmark("rate-limit", create_drain_spec("rate-limit"), REDIS_ONLY, "plain-drain"),
    *create_feature_benchmarks("priorities", REDIS_ONLY),
    Benchmark("at-most-once", create_drain_spec("at-most-once"), REDIS_ONLY, "plain-drain"),
    *create_feature_benchmarks("blobs", REDIS_ONLY),
    *create_feature_benchmarks(
        "blobs-2mb", map_targets("kafka"), create_drain_spec("blobs", payload_bytes=2_000_000)
    ),
    *create_feature_benchmarks("results", REDIS_ONLY),
    *create_feature_benchmarks("scheduled", REDIS_ONLY),
    # CPU time, not rate: half of a short backlog may be prefetched before the timing starts.
    Benchmark(
        "backlog-10k", create_drain_spec(message_count=10_000), ALL_SERVERS, None, "total_cpu"
    ),
    Benchmark(
        "backlog-1m",
        create_drain_spec(message_count=1_000_000),
        map_targets(*SERVER_BROKERS, target=1),
        "backlog-10k",
        "total_cpu",
    ),
    Benchmark(
        "idle-cpu", IDLE_SPEC, map_targets(*SERVER_BROKERS, *CLOUD_BROKERS), None, "idle_cpu"
    ),
    Benchmark("idle-requests", IDLE_SPEC, map_targets(*CLOUD_BROKERS), None, "requests"),
]

BENCHMARKS = {benchmark.name: benchmark for benchmark in (*HEADLINE, *WIDTH)}
