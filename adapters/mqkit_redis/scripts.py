"""The Lua scripts in `lua/`. They use only the commands of Redis 7.0."""

from hashlib import sha1
from importlib.resources import files


class Script:
    """The concatenation of `common.lua` and the files in `names`.

    When Redis is out of memory, it rejects only scripts with `needs_memory`, which add new
    messages. Consumers must still be able to ack, retry and dead-letter, or the backlog could never
    shrink.
    """

    def __init__(self, *names: str, needs_memory: bool = False) -> None:
        directory = files("mqkit_redis") / "lua"
        parts = [(directory / f"{name}.lua").read_bytes() for name in ("common", *names)]
        self.source = b"\n".join([b"#!lua" if needs_memory else b"#!lua flags=allow-oom", *parts])
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest().encode()


DECLARE = Script("check_definition", "declare")
INSPECT = Script("check_definition", "inspect")
SET_FLAG = Script("set_flag")
STATS = Script("stats")

SEND_BODIES = Script("add_bodies", needs_memory=True)
SEND = Script("add", needs_memory=True)
PUT = Script("add")
REMOVE = Script("remove")

JOIN = Script("session", "join")
LEAVE = Script("session", "leave")
SETTLE = Script("session", "settle")
COLLECT = Script("session", "collect")
REBALANCE = Script("session", "rebalance")
READ_SHARDS = Script("session", "read_shards")

STORE = Script("store")
