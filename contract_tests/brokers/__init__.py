"""Private broker processes for tests that configure a broker or inject faults into it.

with Redis(aof=True) as redis, Proxy(redis.port) as proxy:
    url = proxy.route_url(redis.url)
    redis.kill()
    redis.start()
"""

from .certificates import Certificates
from .emulators import LOOPBACK_GUARDS, SQS, PubSub, uses_pstest
from .install import BrokerError
from .kafka import Kafka, KafkaCluster
from .postgres import Postgres
from .proxy import Proxy
from .rabbitmq import RabbitMQ, RabbitMQCluster
from .redis import Redis, RedisCluster, RedisSentinel
from .server import Cluster, Server

__all__ = [
    "LOOPBACK_GUARDS",
    "SQS",
    "BrokerError",
    "Certificates",
    "Cluster",
    "Kafka",
    "KafkaCluster",
    "Postgres",
    "Proxy",
    "PubSub",
    "RabbitMQ",
    "RabbitMQCluster",
    "Redis",
    "RedisCluster",
    "RedisSentinel",
    "Server",
    "uses_pstest",
]
