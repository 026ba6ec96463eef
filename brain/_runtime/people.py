"""Asking a person: questions that pause a run, and the decisions that let it go on.

The rule: a decision belongs to the very question and draft that were shown, and is never changed.
If either differs on a resume, the person is asked again. Only the spelling of a question may be
mended, once the run has acted on its decision.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from brain._runtime.budget import Pause
from brain._runtime.deliveries import attachments_at
from brain._runtime.events import emit, warn
from brain._runtime.frame import REMINDED, Frame, current_frame, mark, marks
from brain._runtime.record import Decision, Record, has_expired
from brain._runtime.threads import Lingering, resolved
from brain._runtime.work import Work
from brain._values import checks
from brain._values.checks import wrong_type
from brain._values.plain import Lent, clip, digest, snapshot, to_plain, to_text
from brain._values.span import DONE, Span
from brain.errors import ConfigError

Reviewer = Callable[[dict[str, Any]], Any]
Choices = Mapping[str, str | None]
_FIELD_TYPES = {"text": str, "arguments": dict}

_EXPIRED = {"decision": "reject", "text": "Nobody decided before the question expired."}
_MOST_TYPOS = 3  # words that may differ between two spellings of one question

Reminder = tuple[float, Callable[[dict[str, Any]], object]]


class _NoDefault:
    def __repr__(self) -> str:
        return "<none>"

    def __reduce__(self) -> str:
        return "NO_DEFAULT"


NO_DEFAULT: Any = _NoDefault()


@attrs.frozen
class Timing:
    """What happens to a question that nobody answers. `ask_human` describes each part."""

    expires: float | None = None
    default: Any = NO_DEFAULT
    remind: Reminder | None = attrs.field(
        default=None, converter=attrs.converters.optional(checks.reminder)
    )

    def __attrs_post_init__(self) -> None:
        if self.expires is None and self.default is not NO_DEFAULT:
            raise ConfigError(
                "default= is the decision once a question expires. Give expires= too."
            )
        expires = math.inf if self.expires is None else checks.amount("expires", self.expires)
        if self.remind and self.remind[0] >= expires:
            raise ConfigError(
                f"The reminder after {self.remind[0]:g} seconds would never be sent, since the "
                f"question expires after {expires:g}. Remind sooner."
            )

    def from_now(self, shown: dict[str, Any], record: Record) -> dict[str, Any]:
        """What a question that is asked now keeps of this."""
        now, kept = time.time(), dict[str, Any]()
        if self.expires is not None:
            kept["expires_at"] = now + self.expires
        if self.default is not NO_DEFAULT:
            default = checked(shown, self.default)
            kept["default"] = record.storable(default, "the default", strict=True)
        if self.remind is not None:
            kept["remind_at"] = now + self.remind[0]
        return kept


_NO_TIMING = Timing()


def ask_human(
    question: str,
    draft: Any = None,
    *,
    choices: Choices | Iterable[str] | None = None,
    reviewer: Reviewer | None = None,
    expires: float | None = None,
    default: Any = NO_DEFAULT,
    remind: Reminder | None = None,
) -> Any:
    """Suspend the run until a person decides, and return the decision.

    A decision binds to the question and draft that were shown. If either differs on resume,
    the person is asked again.

    Once a question has expired, an answer that differs from its `default` is refused.

    Args:
        question: What to ask.
        draft: What the question is about.
        choices: The decisions allowed: a list, or each with the field that it needs, such as
            `{"approve": None, "edit": "text"}`. `resume` then refuses any other, and the
            decision comes back as a dict: `{"decision": "approve"}`.
        reviewer: A function of the question's dict that decides at once, with no suspension.
        expires: Seconds after which the decision is `default`.
        default: Without one, that is `{"decision": "reject", "text": ...}`.
        remind: `(seconds, f)`. If the question is still open then, `f(question_dict)` is called
            once. The dict also has the `run_id`.
    """
    frame = current_frame()
    if frame is None:
        raise ConfigError("ask_human() suspends a run, so call it inside a pattern's run().")
    shown = {"question": str(checks.text("The question", question)), "draft": draft}
    if choices is not None:
        shown["choices"] = checked_choices(choices)
    return ask(frame, "question", shown, reviewer=reviewer, timing=Timing(expires, default, remind))


def ask(
    parent: Frame,
    name: str,
    shown: dict[str, Any],
    *,
    reviewer: Reviewer | None = None,
    timing: Timing = _NO_TIMING,
    by_place: bool = False,
    shared: str = "",
) -> Any:
    """The decision on the question `shown`. Raises `Pause` if there is none yet.

    Places that ask the same with the same text for `shared` have one question, and one decision.
    """
    record = parent.run.record
    draft = to_plain(shown["draft"], to_text, merge_keys=record.is_before_owners)
    coming = parent.past and parent.past.coming()
    is_mended = coming and _is_spelt_otherwise(coming, shown["question"], draft)
    match_key = digest(coming.task if coming and is_mended else shown["question"], draft)
    span = parent.next("human", name, shown["question"], match_key, by_place=by_place)
    if span.exception is not None:
        raise span.exception
    if span._state == DONE and span._question is not None:
        return _answer(parent, shown, span._question)
    with Work(parent, span) as frame:
        if reviewer is None and frame.past:  # the steps of a reminder that has been sent
            frame.skip_recorded_steps()
        key, question = digest(frame.place, match_key), span._question or {}
        # Format 1 used that as the id, though two runs could share it.
        if key not in record.decisions and key != question.get("id"):
            key = digest(record.id, record.birth, key)
        if shared and key != question.get("id"):
            key = digest(record.id, record.birth, shared, name, span._occurrence, match_key)
        if key != question.get("id"):
            question = record.storable({"id": key, **snapshot(shown)}, "the question")
            if attachments := attachments_at(parent, every=True):
                question["attachments"] = list(attachments)
            question |= timing.from_now(shown, record)
        span._question, is_open = question, key not in record.decisions
        if record.is_dry:  # the code that follows a decision must not run
            if not is_open:
                _answer(parent, shown, question)
            raise Pause("It was left to go on later.")
        if is_open and reviewer is not None and not has_expired(question, time.time()):
            record.decide([_review(frame, reviewer, question)])
        elif is_open:
            _wait_for_decision(frame, question, timing.remind)
        if span._is_resumed:
            decided = min(record.decisions[key].at, question.get("expires_at", math.inf))
            Lingering(frame).wait_for_turn(decided)
        answer = _answer(parent, shown, question)
        span.answer, span.ok = to_text(answer), True
    return answer


def _wait_for_decision(frame: Frame, question: dict[str, Any], reminder: Reminder | None) -> None:
    """Return once the question has a decision or has expired, or else pause."""
    record, lingering, is_told = frame.run.record, Lingering(frame), False
    while question["id"] not in record.decisions:
        if has_expired(question, time.time()):
            record.decide([Decision(question, question.get("default", _EXPIRED))])
            break
        wake = min(_remind(frame, question, reminder), question.get("expires_at", math.inf))
        if not is_told:
            is_told = True
            emit(frame, "waiting", snapshot(question))
        # With no worker, the caller is who answers, and must first be given the question.
        if not (record.has_worker and lingering.goes_on(wake)):
            record.wakes[frame.span] = wake
            raise Pause("Waiting for a person.")
    lingering.end()


def _is_spelt_otherwise(recorded: Span, question: str, draft: Any) -> bool:
    """Whether a question that was answered and acted on is this one, but for typos."""
    if recorded.kind != "human" or recorded._state != DONE:
        return False
    old, new = recorded.task.split(), question.split()
    if len(old) != len(new) or recorded._match_key != digest(recorded.task, draft):
        return False
    changed = [n for n in range(len(old)) if old[n] != new[n]]
    return len(changed) <= _MOST_TYPOS and all(_is_typo(old[n], new[n], n == 0) for n in changed)


def _is_typo(old: str, new: str, is_first_word: bool) -> bool:
    """Whether these are one plain word. A name, a number or an address never is."""
    old, new = (word.rstrip(".,:;!?") for word in (old, new))
    if is_first_word:
        old, new = old[:1].lower() + old[1:], new[:1].lower() + new[1:]
    if old == new or not ((old + new).isalpha() and (old + new).islower() and old[:1] == new[:1]):
        return old == new
    letters = Counter(old), Counter(new)
    differences = (letters[0] - letters[1]).total() + (letters[1] - letters[0]).total()
    return differences <= (2 if len(old) == len(new) > 5 else 1)  # 2 for a letter that is replaced


def _remind(frame: Frame, question: dict[str, Any], reminder: Reminder | None) -> float:
    """Send the reminder if it is due. Gives when it will be, or infinity if there is no more.

    It is recorded first, so a crash may lose it but never repeats it.
    """
    when: float = question.get("remind_at", math.inf)
    if reminder is None or when == math.inf or question["id"] in marks(frame, REMINDED):
        return math.inf
    if time.time() < when:
        return when
    mark(frame, REMINDED, question["id"])
    frame.write(commit=True)
    try:
        resolved(reminder[1]({**snapshot(question), "run_id": frame.run.id}))
    except Exception as error:
        warn("A reminder raised", error=error)
    return math.inf


def _answer(asker: Frame, shown: dict[str, Any], question: dict[str, Any]) -> Any:
    """The decision on a recorded question, in the form that the running code asks for."""
    decision = asker.run.record.decisions[question["id"]]
    is_late = has_expired(question, decision.at)
    if is_late and "default" not in question:
        return snapshot(_EXPIRED)
    try:
        return Lent(checked(shown, question["default"] if is_late else decision.answer)).kept
    except ConfigError:
        change = f"the decision {clip(repr(decision.answer), 80)} is no longer among the choices"
        raise asker.diverged(change) from None


def _review(frame: Frame, reviewer: Reviewer, question: dict[str, Any]) -> Decision:
    """Ask a `reviewer` function. It may wait for a person, so deadlines stand still meanwhile."""
    began = time.perf_counter()
    try:
        with frame.deadlines_paused():
            answer = checked(question, resolved(reviewer(snapshot(question))))
    finally:
        frame.span._note(waited=time.perf_counter() - began)
    return Decision(question, frame.run.record.storable(answer, "the decision"), "reviewer")


def checked_choices(given: Choices | Iterable[str]) -> dict[str, str | None]:
    listed = isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)
    choices: Any = dict.fromkeys(given) if listed else given
    if not (isinstance(choices, Mapping) and choices) or not all(
        isinstance(name, str) and isinstance(field, str | None) for name, field in choices.items()
    ):
        raise wrong_type('choices must be like ["yes", "no"] or {"edit": "text"}', given)
    return dict(choices)


def checked(question: dict[str, Any], answer: Any) -> Any:
    """`answer`, as a dict if the question has choices. A `ValueError` if it is none of them."""
    choices: Choices | None = question.get("choices")
    if choices is None:
        return snapshot(answer)
    given = dict(answer) if isinstance(answer, Mapping) else {"decision": answer}
    choice = given.get("decision")
    if isinstance(choice, str) and choice in choices:
        needed = choices[choice]
        typed = all(isinstance(given[f], kind) for f, kind in _FIELD_TYPES.items() if f in given)
        # The result of an effect that is reported as done may be any value.
        if (typed or choice == "done") and (needed is None or needed in given):
            return snapshot(given)
    forms = (
        f'"{name}"' if field is None else f'{{"decision": "{name}", "{field}": ...}}'
        for name, field in choices.items()
    )
    raise ConfigError(
        f"{clip(repr(answer), 80)} is not a decision on {clip(question['question'], 80)!r}. "
        f"Give one of: {', '.join(forms)}."
    )


def apply(record: Record, decision: Any, answers: Mapping[str, Any] | None, by: str | None) -> None:
    """Add the decisions to the record: all of them or, with a `ValueError`, none."""
    checks.instance("by must be text", by, str | None)
    pending = {question["id"]: question for question in record.pending()}
    if decision is not None and answers is not None:
        raise ConfigError("Give either one decision or answers={id: decision}, not both.")
    if decision is not None:
        answers = {_question_meant(record, pending): decision}
    elif answers is not None and not isinstance(answers, Mapping):
        raise ConfigError(f"answers must be {{id: decision}}, got {type(answers).__name__}.")
    new = []
    for key, answer in (answers or {}).items():
        earlier = record.decisions.get(key)
        question = earlier.question if earlier else pending.get(key)
        if question is None:
            raise ConfigError(
                f"Run {record.id!r} has no open question {key!r}. Open: {list(pending)}."
            )
        answer = record.storable(checked(question, answer), "the decision", strict=True)
        if earlier is None:
            new.append(Decision(question, answer, by))
            _refuse_if_overruled(new[-1])
        elif earlier.answer != answer:
            who = f", by {clip(earlier.by, 80)}" if earlier.by else ""
            raise ConfigError(
                f"Question {key!r} was already decided as {clip(repr(earlier.answer), 80)}{who}, "
                "and a decision cannot be changed. Resume without one to go on."
            )
    record.decide(new)
    if any(record.decisions.get(each.question["id"]) is not each for each in new):
        apply(record, None, answers, by)  # another process was first with one of them


def _refuse_if_overruled(decision: Decision) -> None:
    """Whoever answers too late must learn that the default counts, and not their answer."""
    question = decision.question
    default = question.get("default", decision.answer)
    if has_expired(question, decision.at) and default != decision.answer:
        raise ConfigError(
            f"Question {question['id']!r} has expired, so its default {clip(repr(default), 80)} "
            "counts. Resume without a decision to go on, or cancel the run."
        )


def _question_meant(record: Record, pending: dict[str, Any]) -> str:
    """The question that a bare decision is for."""
    if len(pending) > 1:
        raise ConfigError(
            f"Run {record.id!r} has {len(pending)} open questions, so say which one this is for: "
            f"answers={{id: decision}}, with ids from {list(pending)}."
        )
    # With none open, it can only be the last decision again, as after a crash.
    if known := list(pending or record.decisions):
        return known[-1]
    if record.is_over:
        raise ConfigError(f"Run {record.id!r} is over, and never asked for a decision.")
    raise ConfigError(f"Run {record.id!r} is not waiting for a decision. Resume without one.")
