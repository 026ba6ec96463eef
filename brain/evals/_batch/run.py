"""Runs a pattern on many tasks, a bounded number at a time: `run_batch` and `iter_batch`.

Each task is an ordinary run of a `Runner`. Its run id is made from the pattern's fingerprint and
the task, never from the task's position. So with a store, the same call does only what is
unfinished, even if the list has grown or been sorted.

The tasks may be the rows of a DataFrame, and the results can become one.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from brain._runtime.budget import UNLIMITED, Amount, Budget, Meter, capped
from brain._runtime.dispatch import checked_task
from brain._runtime.events import logger
from brain._runtime.frame import current_frame
from brain._runtime.record import BatchRow
from brain._runtime.result import PatternResult
from brain._runtime.spending import outside_in
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.messages import ModelLike
from brain._values.plain import clip, digest, is_subclass, to_text
from brain._values.task import attachments_in
from brain._work.executors import capacity
from brain.authoring import ChildLike
from brain.errors import ConfigError, WrongTypeError
from brain.evals._batch.prompt_files import current_id
from brain.evals._batch.spending import Progress, Series, Tally, Total, is_stopped_by_total
from brain.evals._batch.workers import Flight, Job, Task
from brain.evals._cases import Case, check_not_rounded, is_blank, task_key
from brain.evals._tables import Results, Row, output_columns
from brain.models._choice import stand_in_label
from brain.models._throttle import USUAL_WIDTH

if TYPE_CHECKING:
    from brain.stores import Store

Finished = Generator[tuple[int, Row], None, None]

_COUNT_ONE_MORE = "INSERT INTO seen VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET n = n + 1"
_PLACEHOLDER = re.compile(r"\{([^{}\n]+)\}")


class Options(TypedDict, total=False):
    """The keyword arguments that all the functions share. `run_batch` describes them."""

    workers: int | None
    model: ModelLike | None
    budget: Budget | None
    total: Budget | None
    store: str | os.PathLike[str] | Store | None
    cache: str | os.PathLike[str] | Store | None
    batch_id: str | None
    executor: Any
    provider_batch: bool
    retry_failed: bool
    progress: bool | None


def run_batch(
    pattern: ChildLike,
    tasks: Iterable[Any],
    *,
    task: str | None = None,
    workers: int | None = None,
    model: ModelLike | None = None,
    budget: Budget | None = None,
    total: Budget | None = None,
    store: str | os.PathLike[str] | Store | None = None,
    cache: str | os.PathLike[str] | Store | None = None,
    batch_id: str | None = None,
    executor: Any = None,
    provider_batch: bool = False,
    retry_failed: bool = False,
    progress: bool | None = None,
) -> Results:
    """Run each task as a run of its own, and give the results in the order of the tasks.

    A task that fails, pauses or is stopped gives a result that says so, and the others go on. The
    list also has `usage` (of all the runs), `spent` (by this call), `to_frame()` and `save(path)`.
    A paused task goes on with `Runner(pattern, model=..., store=...).resume(result.run_id, ...)`.
    If the pattern is a `Runner`, use that one: its settings hold in the batch too.

    **Without `workers` or `executor`**, the batch finds each hosted model's limit.

    - It widens up to 512 calls, or a quarter of `ulimit -n`. It starts no more calls than could be
      answered one after another in a quarter of their `timeout`, or of their budget's seconds.
    - After a refusal it spaces its calls evenly, and widens slowly. The refused call waits as it
      was asked, and after six refusals in a row all do. A refusal that came of widening uses none
      of the call's retries or its task's `seconds`, and does not move on to the next model of a
      list.
    - Your steps, patterns, tools, listeners and model classes run in 8 tasks at a time. A task that
      waits in `ask_model` does not count, except inside a tool with effects. Your code might hold a
      lock through that wait. So if none of the 8 makes way for 5 seconds, one more goes on, and
      from then on waiting counts too.
    - Under a `total` or a shared budget, it widens only while the rest would pay for a reply of
      `max_tokens`, or else 8,000 tokens, to every call in flight.

    **With `provider_batch=True`**, a tree takes a wave for each call that depends on an earlier
    one.

    - A call fails if its model or last message has changed while it was away, other than in a date
      or time, or if it has changed places with another call. Changed instructions are not noticed.
    - A failed request fails its call. After the provider's own fault or an expired batch, it joins
      the next wave, for three tries in all. If you cancel a batch at the provider, its unanswered
      calls fail. `retry_failed=True` sends those again, and pays again for results that the
      provider no longer has.
    - A wave is split if it has over 50,000 requests or 100 MB, or is refused for its size. If the
      provider's queue is full, the rest is sent as room comes, for up to two days. Two processes
      that make the same call share the work.
    - If a run fails while its request is away, `retry_failed=True` reads the reply. If it ends
      otherwise or is deleted, the reply is paid for but not counted. A batch that no run waits for
      is cancelled and deleted when the next such call on that store and account ends. If you edit
      the pattern, its tasks start anew, and the old runs wait until you cancel them.
    - A task that asks a person is returned as suspended. Use `runner.answer`, and call again.
    - Usage and budgets count the lower price, and the full fee for web searches. A wave takes only
      the calls that a budget is likely to pay for, so a tight one adds a wave unless the model has
      `max_tokens`. Provider batches that share a budget's `key` count each other's waves, but a
      direct call sees a wave's cost only once its replies are read.
    - Embeddings are direct, at the full price. So is a call inside `once` or a tool that is not
      idempotent, with a warning. Under `testing.override`, the stand-in answers at once.
    - A model of another provider, or with a `complete` of your own, is refused before anything is
      spent. One that only your plain code names, or a gateway with no batch API, is refused when it
      is reached, and nothing is lost.

    **In other processes**, a result that cannot be pickled comes back as `to_dict()` has it. After
    Ctrl-C, tasks that are already on a worker run to their end. Workers count towards `total` in
    the store, or on one machine in a temporary file. Across machines with no store, a task is sent
    only when its whole `budget` fits in what is left, and may pass that by a call. If there is no
    `budget` with the same limits either, tasks run one at a time, with a warning.

    Args:
        pattern: A pattern, or anything else that can be a child.
        tasks: Each is text, a typed value, or a list of texts and attachments. Or a pandas Series
            or DataFrame. Two tasks are equal if they have the same text, the same classes in their
            value, and attachments of the same name and content. A file that many have is held once
            in each process.
        task: For a DataFrame, what makes a task of a row, such as `"{title}\\n{body}"`. A row whose
            cells for it are all empty fails, and is not run. Whole numbers are written without
            `.0`, and a float from 2⁵³ to 2⁶⁴ is refused, since pandas may have rounded it.
        workers: The most tasks in flight. By default, as many as the provider takes, of which 8 at
            a time run your own code. With an `executor`, enough to keep that busy.
        model: The model for every call that names none.
        budget: The most that each task may spend.
        total: The most that all may spend, with what the store has of them, for which it first
            lists the store's runs. Its `seconds` count from this call. Tasks that it leaves undone
            end as `budget` or `deadline`, and their `error` says what finishing would cost, at the
            mean of those that ended.
        store: Where the runs are kept. The same call then does only what is unfinished.
        cache: Where replies are kept by their request. A `Runner` that has a cache keeps its own.
        batch_id: Keeps these runs apart from stored ones of the same pattern and tasks.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. It is left open.
        provider_batch: Send the model calls through OpenAI's or Anthropic's batch API, in waves,
            at half the price. It needs a store, and each wave may take a day. It cannot be used
            inside a run, or with an executor other than a `ThreadPoolExecutor`.
        retry_failed: Try the stored failures again.
        progress: Whether to show a bar, with the spend and its projection. By default, in a
            terminal or a notebook.

    Raises:
        ConfigError: The set-up is wrong. The first task to find that ends the batch. But a step
            that returns the wrong type for one task fails that task alone.
        StoreError: The store failed. The same call goes on once it works again.

    >>> [result.answer for result in run_batch(str.upper, ["a", "b"])]
    ['A', 'B']
    """
    options: Any = {k: v for k, v in locals().items() if k in Options.__annotations__}
    batch = Batch([pattern], options)
    if task is None and not _is_pandas(tasks):
        return batch.results([(0, text) for text in _checked_tasks(tasks)])
    rows = tasks_in(tasks, task)
    texts = _checked_tasks("" if row is None else row for row in rows)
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

    It cannot see ahead in a stream, so there `total` counts every stored run of the pattern and
    `batch_id`.

    >>> sorted(result.answer for result in iter_batch(str.upper, iter("ab")))
    ['A', 'B']
    """
    pairs = ((0, task) for task in _checked_tasks(tasks))
    batch = Batch([pattern], options)
    if not isinstance(tasks, Sequence):
        return _numbered(batch.run(pairs))
    again = ((0, task) for task in _checked_tasks(tasks))
    return _numbered(batch.run(pairs, preview=again, count=len(tasks)))


class Batch:
    """Some patterns and their checked options, ready to run tasks.

    Tasks are given as pairs of a pattern's position in `patterns` and a text, so that `compare` can
    run all its patterns in one batch.

    Args:
        label: Shown on the progress bar.
        is_measured: Whether this is an evaluation, which changes no conversation or memory.
        series: The larger piece of work whose total and progress bar this batch shares.
    """

    def __init__(
        self,
        patterns: list[ChildLike],
        options: Options,
        *,
        label: str = "",
        is_measured: bool = False,
        series: Series | None = None,
    ) -> None:
        outer = (frame := current_frame()) and frame.scope.batch_row
        self._is_measured = is_measured or bool(outer and outer.is_measured)
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            known = ", ".join(Options.__annotations__)
            raise WrongTypeError(f"There is no option {unknown[0]}=. The options are {known}.")
        total = options.get("total")
        checks.instance("total must be a Budget(...)", total, Budget | None)
        if total is not None and total.key is not None:
            raise ConfigError("total= is this batch's own, so it has no key. Give that as budget=.")
        if total is not None and total.tool_errors is not None:
            raise ConfigError("tool_errors counts for each run. Give it in budget=, not total=.")
        self._total, self._label = total or UNLIMITED, label
        self.options, self.series = options, series
        self._executor, self._show = options.get("executor"), options.get("progress")
        busy = max(USUAL_WIDTH, 2 * capacity(self._executor))
        workers = checks.optional_cap("workers", options.get("workers"))
        self._workers = workers or (None if self._executor is None else busy)
        if (store := options.get("store")) is not None:
            from brain.stores import open_store

            options = {**options, "store": open_store(store)}  # once, for all the jobs
        self._jobs = [Job(pattern, options) for pattern in patterns]
        is_asked = options.get("provider_batch", False)
        checks.instance("provider_batch must be True or False", is_asked, bool)
        self._in_waves = is_asked and not stand_in_label()  # a test's model answers at once
        if self._in_waves:
            from brain.evals._batch.waves import check_set_up

            check_set_up([job.runner for job in self._jobs], self._executor)

    def results(self, pairs: Sequence[tuple[int, str] | None]) -> Results:
        """Run all the tasks, and give their results in order. None stands for an empty row."""
        tasks = [pair for pair in pairs if pair]
        with contextlib.closing(self.run(tasks, tasks, len(tasks))) as finished:
            by_number = dict(finished)
        advice = self._tally.to_finish()
        for result, _ in by_number.values():
            if is_stopped_by_total(result):
                result.error = f"{result.error} {advice}"
        in_order = (by_number[number] for number in range(len(tasks)))
        rows = [next(in_order) if pair else _empty_row() for pair in pairs]
        results = Results(row.result for row in rows)
        results._rows, results.spent = rows, self._tally.spent
        results._tasks = [pair and pair[1] for pair in pairs]
        results._declared = output_columns(self._jobs[0].runner)
        return results

    def run(
        self,
        pairs: Iterable[tuple[int, str]],
        preview: Iterable[tuple[int, str]] | None = None,
        count: int | None = None,
    ) -> Finished:
        """Yield each task's number and row, as it finishes.

        Args:
            pairs: The tasks. They are read only as there is room for them.
            preview: The same tasks, if they can be read twice, for finding their stored runs.
            count: How many there are, for the progress bar.
        """
        budget = self.series.left() if self.series else self._total
        total = Total(budget)
        self._tally = tally = Tally(total)
        unfinished = self._count_stored(total, preview) if capped(budget) else []
        progress = self.series or Progress(self._show, count, self._label, tally)
        waves = None
        if self._in_waves:
            from brain.evals._batch.waves import Waves

            runners = [job.runner for job in self._jobs]
            resend = self.options.get("retry_failed", False)
            waves = Waves(runners, total.ends or math.inf, resend, progress.note)
            waves.count_unread(unfinished)
        flight = Flight(self._jobs, tally, self._executor, self._workers, waves)
        todo = self._with_batch_name(pairs)
        try:
            for task, result in waves.results(todo, flight) if waves else flight.attempts(todo):
                row = tally.finish(task.number, result)
                progress.add(result)
                yield task.number, row
        finally:
            flight.close()
            if not self.series:  # whose bar stays open for the next batch
                progress.close()
            todo.close()
        if tally.stopped and not self.series:
            logger().warning(f"The batch's total is used up. {tally.to_finish()}")

    def _with_batch_name(self, pairs: Iterable[tuple[int, str]]) -> Generator[Task, None, None]:
        """Mark each task as a row of one named batch, by which memory keeps the rows apart.

        A call that includes the first task of a stored batch continues that batch, under its name.
        """
        name, row = "", None
        if isinstance(pairs, Sequence) and any(job.prefix for job in self._jobs):
            name = next(filter(None, map(self._stored_name, self._with_run_ids(pairs))), "")
        with contextlib.closing(self._with_run_ids(pairs)) as tasks:
            for task in tasks:
                if row is None:
                    name = name or self._stored_name(task) or _tag(task) + os.urandom(8).hex()
                    row = BatchRow(name, self._is_measured)
                yield task._replace(row=row)

    def _stored_name(self, task: Task) -> str:
        """The name of the stored batch whose first task this was, if there is one."""
        store = self._jobs[task.job].runner.store
        run = store._read(task.run_id) if store and task.run_id else None
        name = run.batch_row.batch if run and run.batch_row else ""
        return name if name.startswith(_tag(task)) else ""

    def _with_run_ids(self, pairs: Iterable[tuple[int, str]]) -> Generator[Task, None, None]:
        """Number the tasks and give them run ids. The nth of equal tasks has an id ending in n."""
        import sqlite3

        # Equal tasks are counted in SQLite, which spills to a temporary file, so memory stays flat.
        db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        with contextlib.closing(db):
            db.execute("CREATE TABLE seen (name TEXT PRIMARY KEY, n INT) WITHOUT ROWID")
            for number, (place, text) in enumerate(pairs):
                job, same = self._jobs[place], task_key(text)
                name = f"{job.prefix or place}{same}"
                db.execute(_COUNT_ONE_MORE, key := (ascii(name),))
                [(times,)] = db.execute("SELECT n FROM seen WHERE name = ?", key)
                times += self.series.earlier[same] if self.series else 0
                run_id = f"{name}-{times}" if job.prefix else None
                if run_id and self._is_measured and job.may_have_seen_examples(run_id):
                    run_id += "-case"
                if run_id and job.reads_files:
                    run_id = current_id(job.runner.store, run_id)
                yield Task(number, place, text, run_id, times - 1)

    def _count_stored(self, total: Total, tasks: Iterable[tuple[int, str]] | None) -> list[str]:
        """Count towards the total what these tasks' stored runs have spent. Gives the unfinished.

        A stream's tasks cannot be seen ahead, so there every stored run of the pattern counts.
        """
        stores = {s._location: s for job in self._jobs if (s := job.runner.store) is not None}
        ids = {task.run_id for task in self._with_run_ids(tasks or ())} if stores else ()
        prefixes = tuple(job.prefix for job in self._jobs if job.prefix)
        counted, unfinished, meter = [], [], Meter(total.budget)
        for store in stores.values():
            for run in store.runs():
                if run.id.startswith(prefixes) if tasks is None else run.id in ids:
                    total.before = total.before.plus(Amount.of(run.usage))
                    counted.append((store, run.id))
                    unfinished += [run.id] * (run.status != "done")
        # Calls that `spend` reports cannot be refused. So if they drew on a limit that is used up,
        # no task may start at all.
        for store, run_id in counted if meter.reached(total.before, total.before.names()) else ():
            if (stored := store._read(run_id)) is not None:
                total.used_up = meter.reached(total.before, outside_in(stored.tree).names())
            if total.used_up:
                break
        return unfinished


def _empty_row() -> Row:
    return Row(PatternResult(ok=False, error="The row is empty."))


def _tag(first: Task) -> str:
    """How the name of a batch begins. It shows which task was the batch's first."""
    return digest(first.run_id)[:8]


def _numbered(finished: Finished) -> Generator[PatternResult, None, None]:
    with contextlib.closing(finished):
        for number, (result, _) in finished:
            result.metadata = {**result.metadata, "batch_index": number}
            yield result


def _checked_tasks(tasks: Iterable[Any]) -> Iterator[str]:
    """Check the collection at once, and each task only when it is read."""
    is_table = isinstance(tasks, Mapping) or is_subclass(type(tasks), "pandas", "DataFrame")
    is_one = isinstance(tasks, str | bytes) or is_subclass(type(tasks), "pydantic", "BaseModel")
    if is_table or is_one or not isinstance(tasks, Iterable):
        raise checks.wrong_type("tasks must be a list of texts", tasks)

    def checked(number: int, task: Any) -> str:
        if isinstance(task, Case):  # as a typed value, it would show the model the right answer
            raise WrongTypeError(f"Item {number} of the batch is a Case. Pass its .task.")
        return checked_task(f"item {number} of the batch", task)

    return (checked(number, task) for number, task in enumerate(tasks))


def _is_pandas(tasks: Any) -> bool:
    return any(is_subclass(type(tasks), "pandas", name) for name in ("DataFrame", "Series"))


def tasks_in(table: Any, template: str | None) -> list[Any]:
    """Each row's task, or None if the row is empty. `table` is a DataFrame or a Series."""
    if is_subclass(type(table), "pandas", "Series") and template is None:
        return [None if is_blank(cell) else _number_as_text(cell) for cell in table.tolist()]
    if not is_subclass(type(table), "pandas", "DataFrame"):
        raise checks.wrong_type("task= is a template for the rows of a pandas DataFrame", table)
    names = [str(name) for name in table.columns]
    known = clip(", ".join(f"{{{name}}}" for name in names), 300)
    fields = _PLACEHOLDER.findall("" if template is None else checks.text("task", template))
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
    return [
        None if all(map(is_blank, row.values())) else _fill_template(template, row) for row in rows
    ]


def _number_as_text(cell: Any) -> Any:
    """A number as text, without `.0`. Other cells are left as they are.

    One gap turns a column of whole numbers into floats, but order 1001 is not order 1001.0.
    """
    check_not_rounded(cell)
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return to_text(cell).removesuffix(".0")
    return cell


def _cell_as_text(cell: Any) -> str:
    return "" if is_blank(cell) or isinstance(cell, Attachment) else to_text(_number_as_text(cell))


def _fill_template(template: str, row: dict[str, Any]) -> Any:
    """A row's task: the filled template, with any cells that are attachments beside it."""
    files = [cell for cell in row.values() if isinstance(cell, Attachment)]
    texts = {name: _cell_as_text(cell) for name, cell in row.items()}
    text = _PLACEHOLDER.sub(lambda field: texts.get(field[1], field[0]), template)
    files += [file for file in attachments_in(row, text) if file not in files]
    return [text, *files] if files else text
