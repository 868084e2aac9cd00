"""Threads, waiters, timers and fork handling. Independent of messages and brokers."""
