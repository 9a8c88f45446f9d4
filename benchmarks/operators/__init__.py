"""The workloads of `python -m benchmarks`, a module per family, each with its `ROWS`."""
