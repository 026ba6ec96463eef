"""Playing a scenario: a calm run, an interrupted one and perhaps a fork, each with its checks."""

import contextlib

from brain.errors import ConfigError
from tests.simulation import checks
from tests.simulation.interrupts import INTERRUPTS
from tests.simulation.oracle import Oracle
from tests.simulation.trial import MOVED_CLOCK, Trial, wait_for_branches


class Play:
    """The runs of one scenario. Making it does the calm one."""

    def __init__(self, scenario, folder, store):
        self.scenario, self.folder, self.oracle = scenario, folder, Oracle(scenario.tree)
        self.store = store if scenario.stored else None
        self.calm = self.trial = Trial(scenario, folder, calm=True)
        with self.explained():
            result = self.calm.finish()
            wait_for_branches()
            checks.ends_as_expected(result, self.oracle)
            self._check(self.calm, result)

    @contextlib.contextmanager
    def explained(self, cuts=()):
        """Add to a failure all that is needed to understand it."""
        try:
            yield
        except BaseException as error:
            which = "the calm run" if self.trial is self.calm else f"the run cut by {cuts}"
            lines = [" ".join(line) for line in self.trial.ledger.lines()]
            told = [repr(self.scenario), str(self.scenario.tree), f"The ledger of {which}:", *lines]
            error.add_note("\n".join(told))
            raise

    def cuts(self):
        """The scenario's interrupts, each with its point."""
        shares, calm = self.scenario.interrupts, self.calm.last
        return [(name, int(share * INTERRUPTS[name].points(calm))) for name, share in shares]

    def interrupted(self, cuts):
        """Run it with these interrupts and check it. Gives the names of all that happened."""
        trial = self.trial = Trial(self.scenario, self.folder, self.store)
        try:
            with self.explained(cuts):
                self._play(trial, cuts)
        finally:
            wait_for_branches()
            MOVED_CLOCK.close()
            for run in self.store.runs() if self.store else ():
                self.store.delete(run.id)
        return trial.seen

    def _play(self, trial, cuts):
        for name, point in cuts:
            if was_cut := INTERRUPTS[name].cut(trial, point):
                trial.seen.add(name)
            wait_for_branches()
            if trial.is_abandoned:
                self._check_abandoned(trial)
                return
            if self.store is None and not (was_cut and trial.held):
                break
            checks.prune_keeps_what_can_go_on(trial)
            trial.retry_failed = self.scenario.retry_failed
        else:
            trial.finish()
            wait_for_branches()
        if trial.last is None:  # with no store, Ctrl-C before the first result loses the run
            checks.nothing_twice(trial, self.oracle)
            return
        self._check(trial, trial.last)
        self._note_what_ran(trial, trial.last.trace)
        if self.scenario.fork is not None:
            self._fork(trial, trial.last)

    def _check(self, trial, result):
        checks.store_agrees(trial, result)
        checks.nothing_twice(trial, self.oracle)
        checks.nothing_left_by_a_saga(trial, result.trace)
        checks.answer_rests_on_standing_effects(trial, result)
        checks.spending_is_counted(trial, result)
        checks.no_file_is_half_made(trial, result)
        checks.steering_is_read_or_named(trial, result)
        if trial is not self.calm:
            checks.nothing_unapproved(trial, self.oracle)
            checks.no_reply_asked_for_again(trial, self.calm)
        if trial is self.calm or not self.scenario.outage:  # else it may take another course
            checks.ends_alike(result, self.calm.last)
            checks.effects_are_as_expected(trial, self.oracle)

    def _check_abandoned(self, trial):
        """It was cancelled, or had no store when its stream was closed. Only undos are left."""
        made = trial.ledger.lines("made", "asked")
        if self.store is not None:
            trial.trace = self.store.load(trial.run_id).trace
            if not self.store.prune(0):
                trial.outage = trial.retry_failed = False
                result = trial.finish()
                assert result.stop_reason == "cancelled", result.stop_reason
                checks.store_agrees(trial, result)
                assert self.store.prune(0) == 1, "a run that is over was not pruned"
        assert trial.ledger.lines("made", "asked") == made, "a cancelled run went on"
        checks.nothing_twice(trial, self.oracle)
        checks.nothing_left_by_a_saga(trial, trial.trace)

    def _fork(self, trial, first):
        steps = list(first.trace.walk())[1:]
        at, first_lines = steps[int(self.scenario.fork * (len(steps) - 1))], trial.ledger.lines()
        trial.run_id, trial.outage = f"{trial.owner} fork", self.scenario.seed % 4 == 0
        trial.retry_failed, is_alike = False, not (trial.outage or self.scenario.outage)
        try:
            trial.runner().fork(trial.owner, at, trial.run_id)
        except ConfigError:
            has_undone = any(line.what == "undone" for line in first_lines)
            if not (has_undone or checks.has_undone_a_file(first)):
                raise
            trial.seen.add("refused fork")
            return
        result = trial.finish()
        wait_for_branches()
        trial.seen.add("fork")
        checks.store_agrees(trial, result)
        checks.nothing_twice(trial, self.oracle)
        checks.answer_rests_on_standing_effects(trial, result)
        assert self.store.load(trial.owner).answer == first.answer
        if is_alike:
            checks.ends_alike(result, self.calm.last)

    def _note_what_ran(self, trial, trace):
        spans = list(trace.walk())
        names = {span.name for span in spans}
        for node in self.scenario.tree.walk():
            if node.name in names:
                trial.seen |= {node.kind, *(f"{node.kind} {option}" for option in node.options)}
        facts = {
            "reuse": any(span.reused for span in spans),
            "cache hit": any(span.cached for span in spans),
            "compacted": "compact context" in names,
            "undo": trial.ledger.lines("undone"),
            "outage": self.scenario.outage and not trial.outage,
            "steered": trial.ledger.lines("steered"),
            "reminder": trial.ledger.lines("reminded"),
            "no store": self.store is None,
        }
        trial.seen |= {name for name, happened in facts.items() if happened}
