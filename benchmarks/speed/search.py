"""A query of `Index` beside one of plain FTS5, as benchmarks/search.py measures them."""

from . import report, scripts


def rows(options):
    passages = 2000 if options.quick else 100_000
    work = f"a query of {passages:,} passages, ms"
    if options.data is None:
        return [report.row(work, {}) | {"result": "not run: needs `--data`"}]
    printed = r"plain FTS5 \((?P<ours>[\d.]+) and (?P<bare>[\d.]+) ms"
    ms = scripts.figures("search", [options.data, passages], printed)
    if options.quick:  # the target is for the full size, where fixed costs do not count
        return [report.row(work, ms)]
    return [report.row(work, ms, ("ours", "bare", "≤", 1.5))]
