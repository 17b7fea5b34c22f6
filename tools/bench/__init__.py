"""The benchmarks behind the figures in docs/. Run each from a checkout, as `python -m tools.bench.NAME`."""
