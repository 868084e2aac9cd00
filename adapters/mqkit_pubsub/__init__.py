"""Google Cloud Pub/Sub for mqkit."""

from mqkit_pubsub.adapter import PubSubAdapter

__all__ = ["PubSubAdapter"]
