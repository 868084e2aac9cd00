"""Apache Kafka in KRaft mode, standalone or as a three-node cluster."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .certificates import Certificates
from .install import find_java, install_maven_artifacts, run_command
from .ports import format_authority
from .server import Cluster, Server

ARTIFACTS = ("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36")

_CLUSTER_ID = "bXFraXQtdGVzdC1rYWZrYQ"
_SCRAM = ("SCRAM-SHA-256", "SCRAM-SHA-512")
_JVM_OPTIONS = (
    *("-Xms64m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)
# Tuned for thousands of short-lived topics and groups on a loaded 2-core machine.
_TUNING = {
    "background.threads": 2,
    "num.io.threads": 4,
    "num.network.threads": 2,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 64 << 10,
    "log.segment.delete.delay.ms": 1000,
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 2,
    "group.initial.rebalance.delay.ms": 0,
    # At the default of 5 ms, a benchmark peer that commits each message gets 190 commits a second.
    "group.coordinator.append.linger.ms": 0,
    "group.min.session.timeout.ms": 500,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 500,
}


def _get_replication_properties(replication_factor: int) -> dict[str, object]:
    majority = replication_factor // 2 + 1
    return {
        "default.replication.factor": replication_factor,
        "min.insync.replicas": majority,
        "offsets.topic.replication.factor": replication_factor,
        "transaction.state.log.replication.factor": replication_factor,
        "transaction.state.log.min.isr": majority,
    }


class Kafka(Server):
    """`properties` extends `server.properties`, and `password` enables SASL PLAIN and SCRAM.

    Clients connect to `advertised_port` (default: `port`). For a proxy, set it before `start`.
    """

    ready_line = "Kafka Server started"

    def __init__(
        self,
        *,
        properties: Mapping[str, object] | None = None,
        tls: bool = False,
        client_certs: bool = False,
        username: str = "mqkit",
        password: str | None = None,
        advertised_port: int | None = None,
        node_id: int = 1,
    ) -> None:
        jars = install_maven_artifacts("kafka", *ARTIFACTS)
        self._java_command: list[str | Path] = [find_java(), *_JVM_OPTIONS, "-cp", jars / "*"]
        super().__init__()
        self.username, self.password = username, password
        self.tls = Certificates(self.directory, username) if tls or client_certs else None
        self.advertised_port = advertised_port or self.port
        self.node_id = node_id
        self._internal_listener = f"INTERNAL://{format_authority(self.ports.reserve_port())}"
        controller = format_authority(self.ports.reserve_port())
        self.voter = f"{node_id}@{controller}"
        protocol = ("SASL_" if password else "") + ("SSL" if self.tls else "PLAINTEXT")
        self.properties: dict[str, object] = {
            "node.id": node_id,
            "process.roles": "broker,controller",
            "log.dirs": self.directory / "data",
            "listeners": (
                f"CLIENT://{format_authority(self.port)},{self._internal_listener},CONTROLLER://{controller}"
            ),
            "listener.security.protocol.map": (
                f"CLIENT:{protocol},INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT"
            ),
            "inter.broker.listener.name": "INTERNAL",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": self.voter,
            **_TUNING,
            **_get_replication_properties(1),
            **self._get_tls_properties(client_certs),
            **self._get_sasl_properties(),
            **(properties or {}),
        }

    @property
    def url(self) -> str:
        """The URL without TLS options or credentials, which the test adds."""
        return f"kafka://{format_authority(self.advertised_port)}"

    def prepare_command(self) -> Sequence[str | Path]:
        config = self.directory / "server.properties"
        advertised = f"CLIENT://{format_authority(self.advertised_port)},{self._internal_listener}"
        properties = {"advertised.listeners": advertised, **self.properties}
        config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        if not (self.directory / "data").exists():
            credentials = f'[name="{self.username}",password="{self.password}"]'
            users = [
                f"--add-scram={mechanism}={credentials}" for mechanism in _SCRAM if self.password
            ]
            run_command(
                *(*self._java_command, "kafka.tools.StorageTool", "format", *users),
                *("--cluster-id", _CLUSTER_ID, "--config", config),
                env=self.get_environment(),
            )
        return [*self._java_command, f"-Djava.io.tmpdir={self.directory}", "kafka.Kafka", config]

    def _get_tls_properties(self, client_certs: bool) -> dict[str, object]:
        if not self.tls:
            return {}
        keystore = self.directory / "keystore.pem"
        keystore.write_text(self.tls.server_key.read_text() + self.tls.server_cert.read_text())
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.tls.ca,
            "listener.name.client.ssl.client.auth": "required" if client_certs else "none",
        }

    def _get_sasl_properties(self) -> dict[str, object]:
        if not self.password:
            return {}
        package = "org.apache.kafka.common.security"
        user = f'user_{self.username}="{self.password}"'
        modules = {
            "PLAIN": f"{package}.plain.PlainLoginModule required {user};",
            **dict.fromkeys(_SCRAM, f"{package}.scram.ScramLoginModule required;"),
        }
        return {
            "sasl.enabled.mechanisms": ",".join(modules),
            **{
                f"listener.name.client.{mechanism.lower()}.sasl.jaas.config": module
                for mechanism, module in modules.items()
            },
        }


class KafkaCluster(Cluster[Kafka]):
    """Three nodes, with a default replication factor of 3 and `min.insync.replicas=2`."""

    def __init__(self, *, properties: Mapping[str, object] | None = None) -> None:
        properties = {**_get_replication_properties(3), **(properties or {})}
        super().__init__([Kafka(properties=properties, node_id=node_id) for node_id in (1, 2, 3)])
        voters = ",".join(node.voter for node in self.nodes)
        for node in self.nodes:
            node.properties["controller.quorum.voters"] = voters

    @property
    def url(self) -> str:
        return f"kafka://{format_authority(*(node.advertised_port for node in self.nodes))}"
