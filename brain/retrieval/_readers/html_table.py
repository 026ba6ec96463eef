"""An HTML table as a grid, so that the cells after a merged one stay in their columns."""

from __future__ import annotations

import math

from brain.retrieval._readers.outline import Outline, repeated

_WIDEST = 1000  # as in browsers


class Table:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._rows: list[list[str]] = []
        self._above: dict[int, tuple[float, str]] = {}  # by column: a cell's last row, and its text
        self._spans = 1, 1
        self._first_data_row = math.inf

    def start_row(self) -> None:
        self._end_row()
        self._rows.append([])

    def start_cell(self, rows: int, columns: int, *, is_header: bool) -> None:
        if not self._rows:
            self.start_row()
        self._spans = rows, min(max(columns, 1), _WIDEST)
        if not is_header:
            self._first_data_row = min(self._first_data_row, len(self._rows) - 1)

    def end_cell(self, text: str) -> None:
        row, (rows, columns) = self._rows[-1], self._spans
        while len(row) in self._above:
            self._repeat(self._above[len(row)][1])
        last = len(self._rows) + rows - 1 if rows else math.inf  # 0 means to the group's end
        if rows != 1:
            self._above |= {len(row) + n: (last, repeated(text)) for n in range(columns)}
        row.append(text)
        for _ in range(columns - 1):
            self._repeat(repeated(text))

    def end_group(self) -> None:
        self._end_row()
        self._above = {}

    def finish(self) -> None:
        self._end_row()
        header = min(self._first_data_row, len(self._rows))
        self._outline.cells(self._rows, header=max(1, int(header)))

    def _end_row(self) -> None:
        if self._above:
            for column in range(len(self._rows[-1]), max(self._above) + 1):
                self._repeat(self._above.get(column, (0, ""))[1])
            self._above = {k: v for k, v in self._above.items() if v[0] > len(self._rows)}

    def _repeat(self, text: str) -> None:
        self._outline.count_unpacked(len(text) + 3)  # with the bar between cells
        self._rows[-1].append(text)
