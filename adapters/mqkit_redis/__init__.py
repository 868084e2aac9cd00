"""The Redis Streams adapter, for Redis 7 and later and for Valkey."""

from mqkit_redis.adapter import RedisAdapter

__all__ = ["RedisAdapter"]
