"""The benchmarks behind docs/benchmarks.md. Run each as `python -m tests.bench.NAME`."""
