"""Redis and Valkey: standalone, as a cluster, or with Sentinel."""

from collections.abc import Sequence
from pathlib import Path

from .certificates import Certificates
from .install import install_conda_packages, run_command
from .ports import HOST, format_authority
from .server import Cluster, Server, wait_until

PACKAGES = {"redis-8": "redis-server 8.*", "redis-7": "redis-server 7.*", "valkey": "valkey-server"}


class Redis(Server):
    """`password` alone protects the default user; with `username` it defines the only ACL user."""

    ready_line = "Ready to accept connections"

    def __init__(
        self,
        distribution: str = "redis-8",
        *,
        aof: bool = False,
        args: Sequence[str] = (),
        tls: bool = False,
        client_certs: bool = False,
        username: str = "",
        password: str | None = None,
        acl: str = "~* &* +@all",
    ) -> None:
        self._bin = install_conda_packages(distribution, PACKAGES[distribution]) / "bin"
        super().__init__()
        self.username, self.password = username, password
        self.tls = Certificates(self.directory) if tls or client_certs else None
        self.args: list[str | Path] = ["--bind", HOST, "--save", ""]
        if self.tls:
            self.args += ["--port", "0", "--tls-port", str(self.port)]
            self.args += ["--tls-cert-file", self.tls.server_cert]
            self.args += ["--tls-key-file", self.tls.server_key]
            self.args += ["--tls-ca-cert-file", self.tls.ca]
            self.args += ["--tls-auth-clients", "yes" if client_certs else "no"]
        else:
            self.args += ["--port", str(self.port)]
        if username:
            self.args += ["--user", "default", "off"]
            self.args += ["--user", username, "on", f">{password}", *acl.split()]
        elif password:
            self.args += ["--requirepass", password]
        if aof:
            self.args += ["--appendonly", "yes", "--appendfsync", "always"]
        self.args += args

    @property
    def url(self) -> str:
        scheme = "rediss" if self.tls else "redis"
        authority = format_authority(self.port, username=self.username, password=self.password)
        return f"{scheme}://{authority}"

    def prepare_command(self) -> Sequence[str | Path]:
        return [self._bin / "redis-server", *self.args]

    def run_cli(self, *args: str) -> str:
        """Run `redis-cli` against this server and return its output."""
        command: list[str | Path] = [self._bin / "redis-cli", "-h", HOST, "-p", str(self.port)]
        if self.tls:
            command += ["--tls", "--cacert", self.tls.ca]
            command += ["--cert", self.tls.client_cert, "--key", self.tls.client_key]
        if self.password:
            command += ["--user", self.username or "default", "--pass", self.password]
        return run_command(*command, *args, env=self.get_environment())


class RedisCluster(Cluster[Redis]):
    """Three masters that share the slots, each with `replicas` replicas."""

    def __init__(
        self, distribution: str = "redis-8", *, replicas: int = 0, aof: bool = False
    ) -> None:
        super().__init__([Redis(distribution, aof=aof) for _ in range(3 * (1 + replicas))])
        self._replicas = replicas
        self._cluster_created = False
        for node in self.nodes:
            node.args += ["--cluster-enabled", "yes", "--cluster-node-timeout", "5000"]
            node.args += ["--cluster-port", str(node.ports.reserve_port())]
            node.args += ["--repl-diskless-sync-delay", "0"]

    @property
    def url(self) -> str:
        return f"redis://{format_authority(*(node.port for node in self.nodes))}"

    def start(self) -> None:
        super().start()
        if not self._cluster_created:
            addresses = [format_authority(node.port) for node in self.nodes]
            self.nodes[0].run_cli(
                *("--cluster", "create", *addresses),
                *("--cluster-replicas", str(self._replicas), "--cluster-yes"),
            )
            self._cluster_created = True
        wait_until(
            lambda: all(
                "cluster_state:ok" in node.run_cli("cluster", "info") for node in self.nodes
            ),
            "the Redis cluster to cover every slot",
        )


class Sentinel(Redis):
    """A sentinel that monitors `master`, with a quorum of 1."""

    ready_line = "+monitor"

    def __init__(self, distribution: str, service: str, master: Redis) -> None:
        super().__init__(distribution)
        config = self.directory / "sentinel.conf"
        config.write_text(
            f"sentinel monitor {service} {HOST} {master.port} 1\n"
            f"sentinel down-after-milliseconds {service} 2000\n"
            f"sentinel failover-timeout {service} 10000\n"
        )
        self.args = [config, "--sentinel", "--bind", HOST, "--port", str(self.port)]


class RedisSentinel(Cluster[Redis]):
    """A `master`, its `replica`, and a `sentinel` that monitors them under the name `service`."""

    service = "mqkit"

    def __init__(self, distribution: str = "redis-8", *, aof: bool = False) -> None:
        self.master = Redis(distribution, aof=aof, args=["--repl-diskless-sync-delay", "0"])
        self.replica = Redis(
            distribution, aof=aof, args=["--replicaof", HOST, str(self.master.port)]
        )
        self.sentinel = Sentinel(distribution, self.service, self.master)
        super().__init__([self.sentinel, self.master, self.replica])

    @property
    def url(self) -> str:
        """The sentinel's address."""
        return self.sentinel.url

    def start(self) -> None:
        # A sentinel discovers replicas at startup and then every 10 s, so it starts last.
        self.master.start()
        self.replica.start()
        wait_until(
            lambda: any("link_status:up" in n.run_cli("info") for n in (self.master, self.replica)),
            "the replica to synchronize",
        )
        self.sentinel.start()
        wait_until(
            lambda: (
                "link-status\nok" in self.sentinel.run_cli("sentinel", "replicas", self.service)
            ),
            "the sentinel to discover the replica",
        )
