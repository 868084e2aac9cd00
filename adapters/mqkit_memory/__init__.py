"""The `memory://name` adapter: the reference broker, shared within a process."""

from mqkit_memory.adapter import MemoryAdapter

__all__ = ["MemoryAdapter"]
