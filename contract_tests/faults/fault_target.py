"""Starts private brokers and their proxies, and defines the faults that each broker supports."""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

lazy from confluent_kafka.admin import AdminClient

from ..brokers import (
    SQS,
    Kafka,
    KafkaCluster,
    Proxy,
    PubSub,
    RabbitMQ,
    RabbitMQCluster,
    Redis,
    Server,
)

type FaultInjector = Callable[[random.Random], AbstractContextManager[object]]
"""Returns a context manager that starts a fault on entry and ends it on exit."""

# Kafka fences a killed node, and lets it register again, only after its session timeout.
_FAST_FAILOVER_PROPERTIES = {"broker.session.timeout.ms": 4000, "broker.heartbeat.interval.ms": 500}


@dataclass
class FaultTarget:
    admin_url: str
    """The URL that the parent process uses. It bypasses the proxies, except on Kafka."""
    client_urls: list[str]
    """The URLs that producers and workers use. A network fault may affect only some of them."""
    proxies: list[Proxy] = field(default_factory=list)
    injectors: dict[str, FaultInjector] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.proxies:
            self.injectors |= {
                "link cut": partial(_inject_network_fault, self.proxies, Proxy.close_connections),
                "link stalled": partial(_inject_network_fault, self.proxies, Proxy.delay_traffic),
                "link silent": partial(_inject_network_fault, self.proxies, Proxy.drop_traffic),
            }


def add_url_timeout(url: str, timeout: float) -> str:
    """Return `url` with a `timeout` query parameter, in seconds."""
    return f"{url}{'&' if '?' in url else '?'}timeout={timeout:g}"


@contextmanager
def open_target(name: str) -> Iterator[FaultTarget]:
    """Start the broker `name`, a key of `TARGET_FACTORIES`, and stop it on exit."""
    with ExitStack() as stack:
        yield TARGET_FACTORIES[name](stack)


@contextmanager
def kill_and_restart(server: Server, rng: random.Random | None = None) -> Iterator[None]:
    """Kill `server` on entry and restart it on exit. `rng` only satisfies `FaultInjector`."""
    server.kill()
    yield
    server.start()


@contextmanager
def _inject_network_fault(
    proxies: list[Proxy], start_fault: Callable[[Proxy], None], rng: random.Random
) -> Iterator[None]:
    affected_proxies = rng.sample(proxies, rng.randint(1, len(proxies)))
    for proxy in affected_proxies:
        start_fault(proxy)
    yield
    for proxy in affected_proxies:
        proxy.resume_traffic()


def _start_with_proxies(
    stack: ExitStack, server: Server, injectors: dict[str, FaultInjector]
) -> FaultTarget:
    stack.enter_context(server)
    proxies = [stack.enter_context(Proxy(server.port)) for _ in range(2)]
    return FaultTarget(
        server.url, [proxy.route_url(server.url) for proxy in proxies], proxies, injectors
    )


def _create_sqlite(stack: ExitStack) -> FaultTarget:
    url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/broker.db"
    return FaultTarget(url, [url])


def _start_redis(stack: ExitStack) -> FaultTarget:
    server = Redis(aof=True)

    @contextmanager
    def exhaust_memory(_: random.Random) -> Iterator[None]:
        server.run_cli("config", "set", "maxmemory", "1")
        yield
        server.run_cli("config", "set", "maxmemory", "0")

    injectors = {
        "broker killed": partial(kill_and_restart, server),
        "out of memory": exhaust_memory,
    }
    return _start_with_proxies(stack, server, injectors)


def _start_rabbitmq(stack: ExitStack) -> FaultTarget:
    server = RabbitMQ()

    @contextmanager
    def trigger_memory_alarm(_: random.Random) -> Iterator[None]:
        server.run_rabbitmqctl("set_vm_memory_high_watermark", "absolute", "1MB")
        yield
        server.run_rabbitmqctl("set_vm_memory_high_watermark", "0.6")

    injectors = {
        "broker killed": partial(kill_and_restart, server),
        "memory alarm": trigger_memory_alarm,
    }
    return _start_with_proxies(stack, server, injectors)


def _start_kafka(stack: ExitStack) -> FaultTarget:
    # Kafka clients connect to the advertised address, so they all share one proxy.
    server = Kafka(properties=_FAST_FAILOVER_PROPERTIES)
    proxy = stack.enter_context(Proxy(server.port))
    server.advertised_port = proxy.port
    stack.enter_context(server)
    return FaultTarget(
        server.url, [server.url], [proxy], {"broker killed": partial(kill_and_restart, server)}
    )


def _start_rabbitmq_cluster(stack: ExitStack) -> FaultTarget:
    cluster = stack.enter_context(RabbitMQCluster())

    def kill_leader(_: random.Random) -> AbstractContextManager[None]:
        leaders = cluster.nodes[0].run_rabbitmqctl("list_queues", "leader", "--silent").split()
        return kill_and_restart(max(cluster.nodes, key=lambda node: leaders.count(node.node_name)))

    return FaultTarget(cluster.url, [cluster.url], injectors={"leader killed": kill_leader})


def _start_kafka_cluster(stack: ExitStack) -> FaultTarget:
    cluster = stack.enter_context(KafkaCluster(properties=_FAST_FAILOVER_PROPERTIES))

    def kill_leader(_: random.Random) -> AbstractContextManager[None]:
        servers = cluster.url.removeprefix("kafka://")
        admin = AdminClient({"bootstrap.servers": servers, "log_level": 0})
        topics = admin.list_topics(timeout=60).topics.values()
        leaders = [partition.leader for topic in topics for partition in topic.partitions.values()]
        return kill_and_restart(max(cluster.nodes, key=lambda node: leaders.count(node.node_id)))

    return FaultTarget(cluster.url, [cluster.url], injectors={"leader killed": kill_leader})


TARGET_FACTORIES: dict[str, Callable[[ExitStack], FaultTarget]] = {
    "redis": _start_redis,
    "rabbitmq": _start_rabbitmq,
    "rabbitmq-cluster": _start_rabbitmq_cluster,
    "kafka": _start_kafka,
    "kafka-cluster": _start_kafka_cluster,
    "sqlite": _create_sqlite,
    # The emulators do not persist messages, so they are never killed.
    "sqs": lambda stack: _start_with_proxies(stack, SQS(), {}),
    "pubsub": lambda stack: _start_with_proxies(stack, PubSub(), {}),
}
