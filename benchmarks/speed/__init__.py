"""The speed benchmarks that `make bench` runs. docs/reference/performance.md gives their method."""
