"""RabbitMQ, standalone or as a three-node cluster."""

import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from .certificates import Certificates
from .install import install_conda_packages, run_command
from .ports import HOST, format_authority
from .server import Cluster, Server

# By default idle Erlang schedulers busy-wait, which starves the tests on a small machine.
_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
_LOOPBACK_ONLY = "-kernel inet_dist_use_interface {127,0,0,1}"


class PortMapper(Server):
    """Erlang's `epmd`. Without one, a node starts an `epmd` daemon that outlives the tests."""

    def __init__(self, prefix: Path) -> None:
        super().__init__()
        self._prefix = prefix
        self.cookie = secrets.token_hex()

    @property
    def url(self) -> str:
        return f"tcp://{format_authority(self.port)}"

    def prepare_command(self) -> Sequence[str | Path]:
        return [self._prefix / "bin" / "epmd", "-address", HOST, "-port", str(self.port)]

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class RabbitMQ(Server):
    """`config` extends `rabbitmq.conf`.

    With `client_certs` a client must present a certificate, and may authenticate with EXTERNAL.
    """

    ready_line = "Server startup complete"

    def __init__(
        self,
        version: str = "4",
        *,
        config: Mapping[str, object] | None = None,
        tls: bool = False,
        client_certs: bool = False,
        username: str = "guest",
        password: str = "guest",
    ) -> None:
        self._prefix = install_conda_packages(f"rabbitmq-{version}", f"rabbitmq-server {version}.*")
        self._scripts = self._prefix / "lib" / "rabbitmq" / "sbin"
        super().__init__()
        self.username, self.password = username, password
        self.tls = Certificates(self.directory, username) if tls or client_certs else None
        self.node_name = f"rabbit{self.port}@localhost"
        self.port_mapper = self._own_port_mapper = PortMapper(self._prefix)
        self._distribution_port = self.ports.reserve_port()
        self._plugins = "rabbitmq_auth_mechanism_ssl" if client_certs else ""
        self.config: dict[str, object] = {
            "default_user": username,
            "default_pass": password,
            "distribution.listener.interface": HOST,
            "log.connection.level": "warning",
            "log.queue.level": "warning",
        }
        if self.tls:
            self.config |= {
                "listeners.tcp": "none",
                "listeners.ssl.default": format_authority(self.port),
                "ssl_options.cacertfile": self.tls.ca,
                "ssl_options.certfile": self.tls.server_cert,
                "ssl_options.keyfile": self.tls.server_key,
                "ssl_options.verify": "verify_peer" if client_certs else "verify_none",
                "ssl_options.fail_if_no_peer_cert": str(client_certs).lower(),
            }
        else:
            self.config["listeners.tcp.default"] = format_authority(self.port)
        if client_certs:
            self.config |= {
                "auth_mechanisms.1": "PLAIN",
                "auth_mechanisms.2": "EXTERNAL",
                "ssl_cert_login_from": "common_name",
            }
        self.config |= config or {}

    @property
    def url(self) -> str:
        scheme = "amqps" if self.tls else "amqp"
        authority = format_authority(self.port, username=self.username, password=self.password)
        return f"{scheme}://{authority}"

    def run_rabbitmqctl(self, *args: str) -> str:
        """Run `rabbitmqctl` against this node and return its output."""
        return run_command(self._scripts / "rabbitmqctl", *args, env=self.get_environment())

    def prepare_command(self) -> Sequence[str | Path]:
        self.port_mapper.start()
        cookie = self.directory / ".erlang.cookie"
        cookie.touch(mode=0o600)
        cookie.write_text(self.port_mapper.cookie)
        (self.directory / "plugins").write_text(f"[{self._plugins}].\n")
        lines = [f"{key} = {value}\n" for key, value in self.config.items()]
        (self.directory / "rabbitmq.conf").write_text("".join(lines))
        return [self._scripts / "rabbitmq-server"]

    def get_environment(self) -> dict[str, str]:
        return super().get_environment() | {
            "PATH": f"{self._prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self.port_mapper.port),
            "ERL_FLAGS": f"{_NO_BUSY_WAIT} {_LOOPBACK_ONLY}",
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "plugins"),
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_NODENAME": self.node_name,
            # Makes the start script exec the broker, so that signals reach it.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    def stop(self) -> None:
        super().stop()
        self._own_port_mapper.stop()


class RabbitMQCluster(Cluster[RabbitMQ]):
    def __init__(self, version: str = "4", *, config: Mapping[str, object] | None = None) -> None:
        super().__init__([RabbitMQ(version, config=config) for _ in range(3)])
        peers = {
            f"cluster_formation.classic_config.nodes.{number}": node.node_name
            for number, node in enumerate(self.nodes, 1)
        }
        for node in self.nodes:
            node.port_mapper = self.nodes[0].port_mapper
            node.config |= {"cluster_formation.peer_discovery_backend": "classic_config", **peers}

    @property
    def url(self) -> str:
        ports = (node.port for node in self.nodes)
        return f"amqp://{format_authority(*ports, username='guest', password='guest')}"

    def start(self) -> None:
        super().start()
        self.nodes[0].run_rabbitmqctl(
            "await_online_nodes", str(len(self.nodes)), "--timeout", "120"
        )
