"""Injects process, network and broker faults on a seeded schedule, and checks every message."""
