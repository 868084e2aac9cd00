"""Benchmarks of mqkit, its peers and raw client loops. See docs/performance.md."""
