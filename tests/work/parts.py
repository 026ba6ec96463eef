"""What the tests of workers share."""

from brain.patterns import Runner, current_run, wait_for

DAY = 24 * 60 * 60


def paid(task):
    return f"{task} paid {wait_for('paid')}"


def nap(task):
    current_run().sleep(DAY)
    return "slept"


def worked(runner: Runner, run_id="r", **options):
    """The run's result once all that is due has been done."""
    runner.work(until_idle=True, **options)
    return runner.store.load(run_id)


def started(pattern, store, task="x", **options):
    """A Runner whose run `r` has gone as far as it can."""
    runner = Runner(pattern, store=store, name="app", **options)
    runner.start(task, run_id="r")
    worked(runner)
    return runner


def info(runner, run_id="r"):
    return next(run for run in runner.store.runs() if run.id == run_id)
