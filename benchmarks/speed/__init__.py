"""The speed benchmarks that `make bench` runs. docs/contributing/benchmarks.md has their method."""
