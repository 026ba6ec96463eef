"""The speed benchmarks that `make bench` runs. docs/performance.md gives their method."""
