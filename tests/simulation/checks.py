"""What must hold of a trial. Each check compares the run with the ledger or the oracle."""

import re
from collections import Counter

from brain.errors import ChangedCodeError
from tests.simulation.leaves import PRICE, STEERING
from tests.simulation.ledger import receipts_in
from tests.simulation.oracle import EITHER, GONE, OK, REJECTED, STANDS
from tests.simulation.trees import Site
from tests.simulation.trial import has_ended


def nothing_twice(trial, oracle):
    """At no moment did more effects stand than there are slots. Each was undone once at most."""
    room, standing = oracle.count(STANDS, GONE, EITHER), {}
    for line in trial.ledger.lines("made", "undone"):
        own = standing.setdefault((line.run, line.name), set())
        if line.what == "made":
            own.add(line.receipt)
            assert len(own) <= room[line.name], f"an effect happened twice: {sorted(own)}"
        else:
            assert line.receipt in own, f"{line.receipt} was undone twice, or by another run"
            own.remove(line.receipt)
    reminders = Counter(trial.ledger.lines("reminded"))
    assert max(reminders.values(), default=0) <= 1, f"a reminder was sent twice: {reminders}"


def nothing_unapproved(trial, oracle):
    approved = Counter(name for _, name, *_ in set(trial.ledger.lines("approved")))
    made = Counter(line.name for line in trial.ledger.lines("made") if line.run == trial.owner)
    for node in trial.scenario.tree.walk():
        if "approval" in node.options:
            assert made[node.name] <= approved[node.name], f"{node.name} ran unapproved"


def nothing_left_by_a_saga(trial, trace):
    """An effect with an undo stands only if all the Sagas around one of its calls ended well."""
    well = {span.name for span in trace.walk() if span.ok}

    def may_stand(node):
        if node.kind != "saga" or node.name in well:
            yield node.name
            for child in node.children:
                yield from may_stand(child)

    tree = trial.scenario.tree
    doomed = {n.name for n in tree.walk() if "undo" in n.options} - set(may_stand(tree))
    left = [line.receipt for line in trial.ledger.standing() if line.name in doomed]
    folders = {node.name for node in tree.walk() if node.kind == "folder"} - set(may_stand(tree))
    left += [str(path) for name in folders for path in (trial.root / name).glob("*")]
    assert not left, f"a Saga that did not end well left {left}"


def no_file_is_half_made(trial, result):
    """Once the run is at its end, each file is as an agent left it, or is gone."""
    texts = {path.name: path.read_text() for path in trial.root.glob("*/*")}
    assert not any(name.startswith(".") for name in texts), f"a draft is left: {texts}"
    if result.ok and not trial.scenario.outage:
        assert {text for name, text in texts.items() if Site.LOSER not in name} <= {"final"}, texts


def steering_is_read_or_named(trial, result):
    replies = (span for span in result.trace.walk() if span.kind == "model" and span.ok)
    was_read = any(message.text == STEERING for span in replies for message in span.messages)
    is_unread = result.metadata.get("unread_steering") == [STEERING]
    assert was_read + is_unread == ("steer" in trial.seen), (was_read, is_unread)


def answer_rests_on_standing_effects(trial, result):
    lost = set(receipts_in(result.answer)) - {line.receipt for line in trial.ledger.standing()}
    assert not (result.ok and lost), f"the answer rests on {lost}, which do not stand"


def effects_are_as_expected(trial, oracle):
    standing = Counter(line.name for line in trial.ledger.standing())
    missing, extra = oracle.count(STANDS) - standing, standing - oracle.count(STANDS, EITHER)
    assert not missing, f"effects that must stand do not: {dict(missing)}"
    assert not extra, f"abandoned effects stand: {dict(extra)}"
    history = [(line.what, line.name) for line in trial.ledger.lines("made", "undone")]
    names = {name for _, name in history + oracle.history} - oracle.loose
    for group in [names - oracle.unordered, *({name} for name in names)]:
        real, expected = ([x for x in each if x[1] in group] for each in (history, oracle.history))
        assert real == expected, f"the effects went {real}, and not {expected}"


def ends_as_expected(result, oracle):
    ended = result.ok, result.stop_reason == "rejected"
    assert ended == (oracle.end == OK, oracle.end == REJECTED), (oracle.end, result.error)


def ends_alike(result, calm):
    """Only the numbers of the receipts may differ, since a loser may have had more effects."""

    def outcome(result):
        answer = re.sub(r"#\d+", "#", result.answer) if result.ok else None
        return result.ok, result.stop_reason, answer, result.metadata.get("final_state")

    assert outcome(result) == outcome(calm), (outcome(result), outcome(calm), result.error)


def no_reply_asked_for_again(trial, calm):
    """No model has more replies on record than in a calm run, but for losers and overspenders."""

    def replies(trial):
        lines = trial.ledger.lines("recorded", "cached")
        return Counter(x.name for x in lines if Site.LOSER not in x.name and x.run == trial.owner)

    endless = {node.name for node in trial.scenario.tree.walk() if node.kind == "overspending"}
    steered = Counter(line.name for line in trial.ledger.lines("steered"))  # each may answer anew
    extra = replies(trial) - replies(calm) - steered
    again = [name for name in extra if name.split("_")[0] not in endless]
    assert not again, f"finished calls of the models {again} were made again"


def spending_is_counted(trial, result):
    """All that was recorded is counted. A call in flight at a crash may not be."""
    lines = Counter(line.what for line in trial.ledger.lines() if line.run == trial.run_id)
    assert lines["recorded"] <= result.usage.model_calls
    if result.usage.usd is None:  # only a call that is cut short has no price
        assert lines["recorded"] < lines["asked"], "the price is lost"
        return
    calls = result.usage.usd / PRICE.usd
    assert lines["recorded"] <= calls <= lines["asked"], f"{calls} calls were paid for: {lines}"


def has_undone_a_file(result):
    return any(span.name == "undo_write_file" for span in result.trace.walk())


def store_agrees(trial, result):
    assert not isinstance(result.exception, ChangedCodeError), result.error
    if trial.store is not None:
        assert trial.store.load(trial.run_id).answer == result.answer
        [listed] = [run for run in trial.store.runs() if run.id == trial.run_id]
        status = "done" if result.ok else "failed"
        if result.stop_reason == "cancelled":
            status = "cancelled"
        assert trial.run_id not in trial.store.due(), "a run that has ended is still due"
        has_undone = any(line.run == trial.run_id for line in trial.ledger.lines("undone"))
        if result.stop_reason == "budget" and not (has_undone or has_undone_a_file(result)):
            status = "stopped"  # by an inner Runner's, so it can go on with `retry_failed`
        assert (listed.status, listed.pending) == (status, []), (listed, result.stop_reason)


def prune_keeps_what_can_go_on(trial):
    for run in trial.store.runs() if trial.store else ():
        if not has_ended(trial.store.load(run.id)):
            assert trial.store.prune(0) == 0, f"a run that is {run.status} was pruned"
