"""Benchmarks: `python -m bench.table` and `python -m bench.resnet50_report`."""
