"""Benchmarks of feint against baselines: `python -m benchmarks SUITE`."""
