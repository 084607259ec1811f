"""Benchmarks beside the fastest peers. See docs/benchmarks.md."""
