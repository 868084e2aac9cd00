"""RabbitMQ 3.13 and 4.x, over AMQP 0-9-1."""

from mqkit_rabbitmq.adapter import RabbitMQAdapter

__all__ = ["RabbitMQAdapter"]
