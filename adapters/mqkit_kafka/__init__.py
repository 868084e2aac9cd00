"""The Apache Kafka adapter, built on confluent-kafka."""

from mqkit_kafka.adapter import KafkaAdapter

__all__ = ["KafkaAdapter"]
