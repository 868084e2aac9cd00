"""Dedupe records and results, as keys with a TTL."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from mqkit.adapter import Claim, Store
from mqkit_redis import scripts
from mqkit_redis.client import Client, to_milliseconds
from mqkit_redis.keys import FORMAT

_CLAIMS = tuple(Claim)


class RedisStore(Store):
    """Implements `mqkit.adapter.Store` on the adapter's client."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def claim(self, scope: str, keys: Sequence[str], owner: str, ttl: float) -> Sequence[Claim]:
        outcomes = self._run_action("claim", _build_keys(scope, "key", keys), ttl, [owner])
        return [_CLAIMS[outcome] for outcome in outcomes]

    def complete(self, scope: str, keys: Sequence[str], window: float) -> None:
        self._run_action("complete", _build_keys(scope, "key", keys), window, [])

    def release(self, scope: str, keys: Sequence[str], owner: str) -> None:
        self._run_action("release", _build_keys(scope, "key", keys), 0, [owner])

    def put_results(self, scope: str, results: Mapping[str, bytes], ttl: float) -> None:
        self._run_action("put", _build_keys(scope, "result", results), ttl, results.values())

    def get_result(self, scope: str, id: str) -> bytes | None:
        [key] = _build_keys(scope, "result", [id])
        result: bytes | None = self._client.run_command(key, ("GET", key))
        return result

    def _run_action(self, action: str, keys: list[bytes], ttl: float, args: Iterable[Any]) -> Any:
        if not keys:
            return []
        args = (action, max(to_milliseconds(ttl), 1), *args)
        return self._client.run_script(
            scripts.STORE, keys, args, durable=action in ("complete", "put")
        )


def _build_keys(scope: str, kind: str, names: Iterable[str]) -> list[bytes]:
    # The scope is the hash tag, so that in a cluster all keys of a batch are on one node.
    prefix = f"mqkit:store:{{{FORMAT}:{quote(scope, safe='/:')}}}:{kind}:"
    return [(prefix + name).encode(errors="surrogatepass") for name in names]
