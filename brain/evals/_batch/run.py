"""Running many tasks, a bounded number at a time.

A DataFrame's rows as the tasks of a batch, and the batch's results as a DataFrame.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import os
import queue
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

from brain._runtime.budget import UNLIMITED, Budget
from brain._runtime.dispatch import checked_task
from brain._runtime.frame import current_frame
from brain._runtime.record import BatchRow
from brain._runtime.result import PatternResult
from brain._runtime.threads import take
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.messages import ModelLike
from brain._values.plain import clip, digest, fields_of, is_subclass, to_text
from brain._values.usage import NOTHING, Usage, summed
from brain.authoring import ChildLike
from brain.errors import ConfigError, WrongTypeError
from brain.evals._batch.spending import Bill, Progress, Series, Total
from brain.evals._batch.workers import Job, Task, capacity, workers_for
from brain.evals._cases import Case, is_blank, task_key

if TYPE_CHECKING:
    from brain.stores import Store

Finished = Generator[tuple[int, PatternResult], None, None]


class _Default(int):
    """Tells the default from the same number when it is given."""


WORKERS = _Default(8)


class Options(TypedDict, total=False):
    """The keyword arguments that all the functions share. `run_batch` describes them."""

    workers: int
    model: ModelLike | None
    budget: Budget | None
    total: Budget | None
    store: str | os.PathLike[str] | Store | None
    batch_id: str | None
    executor: Any
    retry_failed: bool
    progress: bool | None


def run_batch(
    pattern: ChildLike,
    tasks: Iterable[Any],
    *,
    task: str | None = None,
    workers: int = WORKERS,
    model: ModelLike | None = None,
    budget: Budget | None = None,
    total: Budget | None = None,
    store: str | os.PathLike[str] | Store | None = None,
    batch_id: str | None = None,
    executor: Any = None,
    retry_failed: bool = False,
    progress: bool | None = None,
) -> Results:
    """Run each task as a run of its own, and give the results in the order of the tasks.

    A task that fails, pauses or is stopped gives a result that says so, and the others go on.
    The list also has `usage`, `spent` (by this call) and `to_frame()`.

    Args:
        pattern: A pattern, or anything else that can be a child.
        tasks: Each is text, a typed value, or a list of texts and attachments. Or a DataFrame.
        task: For a DataFrame, what makes a task of a row, such as `"{title}\\n{body}"`. A row
            whose cells for it are all empty fails, and is not run.
        workers: The most tasks in flight. If it is left out, a larger `executor` is kept busy.
        model: The model for every call that names none.
        budget: The most that each task may spend.
        total: The most that all may spend, with what the store has of them.
        store: Where the runs are kept. The same call then does only what is unfinished.
        batch_id: Keeps these runs apart from stored ones of the same pattern and tasks.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. It is left open.
        retry_failed: Try the stored failures again.
        progress: Whether to show a bar. By default, in a terminal or a notebook.

    Raises:
        ConfigError: The set-up is wrong. The first task to find that ends the batch.
        StoreError: The store failed. The same call goes on once it works again.

    >>> [result.answer for result in run_batch(str.upper, ["a", "b"])]
    ['A', 'B']
    """
    batch = Batch(
        [pattern],
        workers=workers,
        model=model,
        budget=budget,
        total=total,
        store=store,
        batch_id=batch_id,
        executor=executor,
        retry_failed=retry_failed,
        progress=progress,
    )
    if task is None and not _is_pandas(tasks):
        return batch.results([(0, text) for text in _texts(tasks)])
    rows = tasks_in(tasks, task)
    texts = _texts("" if row is None else row for row in rows)
    pairs = [None if row is None else (0, text) for row, text in zip(rows, texts, strict=True)]
    results = batch.results(pairs)
    results._index = tasks.index  # type: ignore[attr-defined]
    return results


def iter_batch(
    pattern: ChildLike, tasks: Iterable[Any], **options: Unpack[Options]
) -> Generator[PatternResult, None, None]:
    """Yield each result as it finishes, in bounded memory. The options are `run_batch`'s.

    Tasks are read only as there is room for them. `result.trace.task` is a result's task, and
    `result.metadata["batch_index"]` its place. Closing the iterator cancels the runs in flight.

    >>> sorted(result.answer for result in iter_batch(str.upper, iter("ab")))
    ['A', 'B']
    """
    pairs = ((0, task) for task in _texts(tasks))
    batch = Batch([pattern], **options)
    if not isinstance(tasks, Sequence):
        return _numbered(batch.run(pairs))
    again = ((0, task) for task in _texts(tasks))
    return _numbered(batch.run(pairs, tasks=again, count=len(tasks)))


def _numbered(finished: Finished) -> Generator[PatternResult, None, None]:
    with contextlib.closing(finished):
        for number, result in finished:
            result.metadata = {**result.metadata, "batch_index": number}
            yield result


def _texts(tasks: Iterable[Any]) -> Iterator[str]:
    is_table = isinstance(tasks, Mapping) or is_subclass(type(tasks), "pandas", "DataFrame")
    is_one = isinstance(tasks, str | bytes) or is_subclass(type(tasks), "pydantic", "BaseModel")
    if is_table or is_one or not isinstance(tasks, Iterable):
        raise WrongTypeError(f"tasks must be a list of texts, got {checks.describe(tasks)}.")

    def checked(number: int, task: Any) -> str:
        if isinstance(task, Case):  # as a typed value, it would show the model the right answer
            raise WrongTypeError(f"Item {number} of the batch is a Case. Pass its .task.")
        return checked_task(f"item {number} of the batch", task)

    return (checked(number, task) for number, task in enumerate(tasks))


class Batch:
    """Some patterns and their options. A task is a text with the number of its pattern.

    `label` is for the progress bar. A batch that `is_measured` changes no conversation or memory.
    """

    def __init__(
        self,
        patterns: list[ChildLike],
        label: str = "",
        is_measured: bool = False,
        /,
        **options: Unpack[Options],
    ) -> None:
        outer = (frame := current_frame()) and frame.scope.batch_row
        self._is_measured = is_measured or bool(outer and outer.is_measured)
        # A search is many batches, which draw on one total and move one bar.
        self._series: Series | None = cast(Any, options).pop("_series", None)
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            known = ", ".join(Options.__annotations__)
            raise WrongTypeError(f"There is no option {unknown[0]}=. The options are {known}.")
        total, batch_id = options.get("total"), options.get("batch_id")
        if total is not None and not isinstance(total, Budget):
            raise WrongTypeError(f"total must be a Budget(...), got {checks.describe(total)}.")
        if total is not None and total.key is not None:
            raise ConfigError("total= is this batch's own, so it has no key. Give that as budget=.")
        self._total, self._label = total or UNLIMITED, label
        self._executor, self._show = options.get("executor"), options.get("progress")
        workers, roomy = options.get("workers", WORKERS), max(WORKERS, 2 * capacity(self._executor))
        self._workers = checks.whole_number("workers", roomy if workers is WORKERS else workers)
        store = options.get("store")
        if store is not None:
            from brain.stores import open_store

            store = open_store(store)
        self._jobs = [
            Job(
                pattern,
                model=options.get("model"),
                budget=options.get("budget"),
                store=store,
                batch_id=batch_id if batch_id is None else checks.text("batch_id", batch_id),
                retry_failed=options.get("retry_failed", False),
            )
            for pattern in patterns
        ]

    def results(self, pairs: Sequence[tuple[int, str] | None]) -> Results:
        """Each task's result, in order. None stands for an empty row."""
        tasks, bill = [pair for pair in pairs if pair], Bill()
        with contextlib.closing(self.run(tasks, tasks=tasks, count=len(tasks), bill=bill)) as done:
            found = dict(done)
        # A task that a lost worker or a used-up total kept from starting did not run either.
        rows = (
            (result, number not in bill.ran and result.trace.number is not None)
            for number, result in sorted(found.items())
        )
        results = Results()
        results.spent = bill.spent
        results._rows = tuple(
            next(rows) if pair else (PatternResult(ok=False, error="The row is empty."), False)
            for pair in pairs
        )
        results += (result for result, _ in results._rows)
        return results

    def run(
        self,
        pairs: Iterable[tuple[int, str]],
        *,
        tasks: Iterable[tuple[int, str]] | None = None,
        count: int | None = None,
        bill: Bill | None = None,
    ) -> Finished:
        """Yield each task's number and result. `tasks` are the same, if they can be read twice."""
        budget = self._series.left() if self._series else self._total
        total = Total(budget, self._workers, resumable=all(j.prefix for j in self._jobs))
        total.bill = bill
        if total.capped:
            self._count_stored(total, tasks)
        workers = workers_for(self._executor, self._jobs, total)
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        flying: dict[Any, Task] = {}
        held: collections.deque[Task] = collections.deque()  # waiting for a share of the total
        progress = self._series or Progress(self._show, count, self._label)
        todo = self._in_rows(pairs)
        try:
            while True:
                # What has finished goes out first, since the next task may be slow to come.
                while len(flying) < self._workers and done.empty():
                    if (task := held.popleft() if held else next(todo, None)) is None:
                        break
                    if (future := workers.submit(task)) is None:
                        held.appendleft(task)
                        break
                    flying[future] = task
                    future.add_done_callback(done.put)
                if not flying:
                    return
                task = flying.pop(future := take(done))
                if (result := workers.collect(task, future)) is None:
                    held.appendleft(task)
                else:
                    progress.add(result)
                    yield task.number, result
        finally:
            workers.cancel(list(flying))
            progress.close()
            todo.close()

    def _in_rows(self, pairs: Iterable[tuple[int, str]]) -> Generator[Task, None, None]:
        """A call that has the first task of a stored batch goes on with that batch."""
        is_listed = isinstance(pairs, Sequence) and any(job.prefix for job in self._jobs)
        name = next(filter(None, map(self._begun_by, self._named(pairs))), "") if is_listed else ""
        row = None
        with contextlib.closing(self._named(pairs)) as tasks:
            for task in tasks:
                if row is None:
                    name = name or self._begun_by(task) or _mark(task) + os.urandom(8).hex()
                    row = BatchRow(name, self._is_measured)
                yield task._replace(row=row)

    def _begun_by(self, task: Task) -> str:
        """The name of the stored batch whose first task this was, if there is one."""
        store = self._jobs[task.job].runner.store
        run = store._read(task.run_id) if store and task.run_id else None
        name = run.batch_row.batch if run and run.batch_row else ""
        return name if name.startswith(_mark(task)) else ""

    def _named(self, pairs: Iterable[tuple[int, str]]) -> Generator[Task, None, None]:
        """A stored run is known by its task and not its place, so a list can grow or be sorted."""
        with contextlib.closing(_Tally()) as tally:
            for number, (job, text) in enumerate(pairs):
                prefix = self._jobs[job].prefix
                name = f"{prefix or job}{task_key(text)}"
                times = tally.add(name)
                yield Task(number, job, text, f"{name}-{times}" if prefix else None, times - 1)

    def _count_stored(self, total: Total, tasks: Iterable[tuple[int, str]] | None) -> None:
        """A stream's tasks cannot be seen ahead, so for one every run of its pattern counts."""
        stores = {s._location: s for job in self._jobs if (s := job.runner.store) is not None}
        ids = {task.run_id for task in self._named(tasks)} if stores and tasks is not None else None
        prefixes = tuple(job.prefix for job in self._jobs if job.prefix)
        for store in stores.values():
            for run in store.runs():
                if run.id.startswith(prefixes) if ids is None else run.id in ids:
                    total.count_stored(run.id, run.usage)


def _mark(first: Task) -> str:
    return digest(first.run_id)[:8]


class _Tally:
    """Counts equal tasks. SQLite spills to a temporary file, so that memory stays flat."""

    _db: Any = None

    def add(self, name: str) -> int:
        if self._db is None:
            import sqlite3

            self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
            self._db.execute("CREATE TABLE seen (name TEXT PRIMARY KEY, n INT) WITHOUT ROWID")
        key = (ascii(name),)
        sql = "INSERT INTO seen VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET n = n + 1"
        self._db.execute(sql, key)
        return int(self._db.execute("SELECT n FROM seen WHERE name = ?", key).fetchall()[0][0])

    def close(self) -> None:
        if self._db is not None:
            self._db.close()


_BRACES = re.compile(r"\{([^{}\n]+)\}")


class Results(list[PatternResult]):
    """What `run_batch` gives: a list with each task's result.

    Attributes:
        spent: What this call paid for, so without what a store or a cache already had.
    """

    spent: Usage = NOTHING
    _index: Any = None
    _rows: tuple[tuple[PatternResult, bool], ...] = ()  # each with whether the store had it

    @property
    def usage(self) -> Usage:
        """What all the runs cost, stored ones included."""
        return summed([result.usage for result in self])

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each task, under the index that the tasks had.

        It has a column for each field of `value`, then `answer`, `ok`, `error`, `usd`, and
        `cached`: whether the store had the run, or the cache had all its replies.
        """
        values, outcomes = [], []
        for result, stored in self._rows:
            calls = [span.cached for span in result.trace.walk() if span.kind == "model"]
            outcome = {
                "answer": result.answer,
                "ok": result.ok,
                "error": result.error,
                "usd": result.usage.usd,
                "cached": stored or (bool(calls) and all(calls)),
            }
            fields = _fields(result.value).items()
            values.append({f"value_{k}" if k in outcome else k: v for k, v in fields})
            outcomes.append(outcome)
        columns = [*dict.fromkeys(name for row in values for name in row), *_OUTCOME]
        rows = [value | outcome for value, outcome in zip(values, outcomes, strict=True)]
        return importlib.import_module("pandas").DataFrame(rows, self._index, columns)


_OUTCOME = ("answer", "ok", "error", "usd", "cached")


def _fields(value: Any) -> Mapping[Any, Any]:
    fields = value if isinstance(value, Mapping) else fields_of(value)
    return fields if fields is not None else {} if value is None else {"value": value}


def _is_pandas(tasks: Any) -> bool:
    return any(is_subclass(type(tasks), "pandas", name) for name in ("DataFrame", "Series"))


def tasks_in(table: Any, template: str | None) -> list[Any]:
    """Each row's task, or None if the row is empty."""
    if is_subclass(type(table), "pandas", "Series") and template is None:
        return [None if is_blank(cell) else _number_as_text(cell) for cell in table.tolist()]
    if not is_subclass(type(table), "pandas", "DataFrame"):
        raise WrongTypeError(
            f"task= is a template for the rows of a pandas DataFrame, got {checks.describe(table)}."
        )
    names = [str(name) for name in table.columns]
    known = clip(", ".join(f"{{{name}}}" for name in names), 300)
    fields = _BRACES.findall("" if template is None else checks.text("task", template))
    # Braces around quotes, as in a JSON example, are text.
    used = [name for name in fields if name in names or not {*name} & {*"\"'"}]
    if template is None or not used:
        raise WrongTypeError(f'A DataFrame needs task="...", a template with any of {known}.')
    for name in used:
        if (times := names.count(name)) != 1:
            raise ConfigError(
                f"task= has {{{name}}}, but {times or 'no'} columns have that name. "
                f"There are {known}."
            )
    columns = [table.iloc[:, names.index(name)].tolist() for name in used]
    rows = (dict(zip(used, row, strict=True)) for row in zip(*columns, strict=True))
    return [None if all(map(is_blank, row.values())) else _filled(template, row) for row in rows]


def _number_as_text(cell: Any) -> Any:
    """One gap turns a column of whole numbers into floats, but order 1001 is not order 1001.0."""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return to_text(cell).removesuffix(".0")
    return cell


def _filled(template: str, row: dict[str, Any]) -> Any:
    files = [cell for cell in row.values() if isinstance(cell, Attachment)]
    texts = {
        name: ""
        if is_blank(cell) or isinstance(cell, Attachment)
        else to_text(_number_as_text(cell))
        for name, cell in row.items()
    }
    text = _BRACES.sub(lambda field: texts.get(field[1], field[0]), template)
    return [text, *files] if files else text
