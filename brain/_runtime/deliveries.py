"""What travels down the tree with a task's text: its typed value, attachments, and a chat's turns.

Patterns pass only text, so the rest is looked up in the frames above when it is needed. A run that
has none pays nothing, and a plain subclass hands it all on without knowing.

The rule in a chat: an agent is shown an earlier message only as it was given to that agent then. If
a step before it took a card number out of the message, later turns must not bring that back.

So each time that the message, or a text made of it, is handed to a step or a model, that is noted
as a *delivery*. It has a key that is the same in every turn. The span notes what was delivered, the
turn keeps those notes, and a later turn looks them up by the key.

A step that redacts may find nothing to remove, so equal text does not prove that no such step came
between. A step's task is therefore a subclass of `str` that names its delivery. Any work on it
gives a plain `str`, and only the very object, or a `Prompt` filled with it, counts as unchanged.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from brain._runtime.frame import Frame
from brain._values.attachment import Attachment
from brain._values.checks import closure_of
from brain._values.messages import Message
from brain._values.plain import digest
from brain._values.span import DONE, Span
from brain._values.task import Filled, Task, attachments_for


def attachments_at(
    frame: Frame, text: str | None = None, *, every: bool = False
) -> tuple[Attachment, ...]:
    """The attachments of every task above that go with `text`: those it names, then the rest.

    By default the text is the nearest task. With `every`, also those that were dropped.
    """
    if not frame.run.has_attachments:
        return ()
    if text is None:
        text = next((f.span.task for f in frame.upwards() if f.span.kind == "pattern"), "")
    found: list[Attachment] = []
    for task in (above.given for above in frame.line() if above.given is not None):
        if every:
            found += task.attachments
        else:
            found = [*(() if task.alone else found), *attachments_for(task, text)]
    # A step may have rearranged a value, and a model matches files to their names by order.
    named = [] if every else [file for file in found if file._digest in text]
    return tuple(dict.fromkeys(sorted(named, key=lambda file: text.index(file._digest)) + found))


def value_behind(frame: Frame, text: str, *, inside: bool = True) -> Any:
    """The value of the nearest task or earlier result that has this text, or else None.

    Without `inside`, the results of the frame's own children do not count.
    """
    below = None
    for above in frame.upwards():
        is_skipped = above.span.kind == "fork" or (above is frame and not inside)
        entries = [] if is_skipped else above.span._entries
        end = next((n for n in reversed(range(len(entries))) if entries[n] is below), len(entries))
        for place in reversed(range(end)):
            entry = entries[place]
            results = [entry] if entry.kind == "pattern" else entry.patterns()
            # Branches may have one text for several values, and the very object tells them apart.
            alike = [s for s in results if s._state == DONE and s.answer == text]
            for span in sorted(alike, key=lambda span: span.answer is not text):
                if span._result.value is not None:
                    return span._result.value
        if above.given is not None and above.given.value is not None and above.given == text:
            return above.given.value
        below = above.span
    return None


_STEP = "of "  # how the key for what a step made begins
_HANDING_ON = frozenset({"run", "arun", "stream", "astream", "stream_text", "ask_model", "StepLog"})
_MOST_FUNCTIONS = 50


@attrs.frozen(eq=False)
class Delivery:
    """What is known of the earlier turns at one place in the tree.

    Attributes:
        chat: Reads them, from `brain.memory`. If it is None, they are just `messages`.
        messages: Those that a pattern has set for all below it.
        key: Names this place. It is "" for the chat itself.
        source: The delivery whose text this one passes on, or was made from.
        is_changed: Whether the text is not simply that of `source`.
        step: A second key, for turns that have nothing under the first: that of the step which made
            the text, or that of this place when it is given a changed one.
        screens: For each set of checks above, its key and the delivery that it checks.
        limit: How much may be sent, and how the rest is summarised.
        model: For a reading of the earlier turns, the `model_key` of the model that gets them.
    """

    chat: Any = None
    messages: tuple[Message, ...] = ()
    key: str = ""
    source: Delivery | None = None
    is_changed: bool = False
    step: str = ""
    screens: tuple[tuple[str, Delivery], ...] = ()
    limit: Any = None
    model: str = ""

    def line(self) -> Iterator[Delivery]:
        """This one and its sources, as far back as the text is the same.

        For a model, the sources follow a delivery for any changed form of that text which the same
        model was given at another place in the tree.
        """
        yield self
        if self.source is not None and not self.is_changed:
            *_, first = sources = list(self.source.line())
            if self.model:
                yield Delivery(key=elsewhere(first.step or first.key, self.model), model=self.model)
            yield from sources

    def named(self, text: str, step: str = "") -> str:
        """The text, marked as this delivery's, or as what `step` has made of that."""
        if self.chat is None:
            return text
        key = _STEP + digest(self.key, step)[:12] if step else self.key
        return Task(text).carrying(delivery=(self.chat.id, key))

    def note(self, span: Span, **more: Any) -> None:
        if self.chat is None or self.source is None:
            return
        note = {"step": self.step} if self.is_changed else {"source": self.source.key}
        span._note(delivered={**span._notes.delivered, self.key: note | more})


NO_TURNS = Delivery()


def delivery_at(frame: Frame) -> Delivery | None:
    """The nearest delivery at or above a frame. None outside any chat."""
    above = frame.upwards() if frame.run.has_history else ()
    return next((each.delivery for each in above if each.delivery), None)


def deliver(parent: Frame, text: str, target: object, span: Span | None = None) -> Delivery | None:
    """The delivery of `text` to the step that `span` is for, or else to the model `target`.

    For the model of the pattern itself, `target` is None.
    """
    if (here := delivery_at(parent)) is None:
        return None
    above = list(parent.upwards())
    between = itertools.takewhile(lambda frame: frame.delivery is None, above)
    in_tool = any(frame.span.kind in ("tool", "around_tool") for frame in between)
    if in_tool and not parent.run.record.is_before_owners:  # 0.2 showed it the turns
        return NO_TURNS  # what a tool starts sees only the task that it is given
    if here.chat is None:
        return here
    given = [frame.delivery for frame in above if frame.delivery]
    sources = {each.key: each for each in reversed(given) if each.chat is here.chat}
    names = [each for chat, each in _deliveries_in(text) if chat == here.chat.id]
    label, is_exact = _label(above, target, span)
    key = digest(here.key, label)[:12]
    if (source := next((sources[each] for each in names if each in sources), None)) is None:
        step = next((each for each in names if each.startswith(_STEP)), "")
        return attrs.evolve(here, key=key, source=here, is_changed=True, step=step)
    # Two children may have one label. If one got the whole message and the other a changed one,
    # they must not share a key.
    key, step = (key, "") if is_exact else (digest(key)[:12], key)
    return attrs.evolve(here, key=key, source=source, is_changed=False, step=step)


def hand_to(frame: Frame, target: object, task: str) -> str:
    """Deliver a task to the step that `frame` has begun, and give the text for its body."""
    span = frame.span
    if (delivery := deliver(frame.parent, task, target, span)) is None:
        return span.task
    frame.delivery, files = delivery, attachments_at(frame) if delivery.is_changed else ()
    delivery.note(span, **({"files": list(files)} if files else {}))
    return delivery.named(span.task)


def note_question(frame: Frame, delivery: Delivery, **said: Any) -> None:
    """Note the `text` and `files`, or the `answer`, of a delivery to a model.

    Of several to one model, the first and the last text are kept, and the last answer.
    """
    asker = next(each.span for each in frame.upwards() if each.span.kind in ("pattern", "choice"))
    said = said if delivery.is_changed or "answer" in said else {}
    more = {"model": delivery.model} if delivery.model else {}
    with frame.run.lock:
        if (note := asker._notes.delivered.get(delivery.key)) is None:
            return delivery.note(asker, is_question=True, **said, **more)
        if "text" in said:
            said = {} if said["text"] == note.get("text") else {"last": said["text"]}
        return asker._note(delivered={**asker._notes.delivered, delivery.key: note | said})


def model_key(model: Any, places: Callable[[object], str | None]) -> str:
    """A hosted model is known by its name and address, and any other by its place in the tree."""
    if model is None or isinstance(model, str):
        return digest(model, None)[:12]
    if isinstance(model, list | tuple):
        return digest([model_key(each, places) for each in model])[:12]
    if hasattr(getattr(model, "_endpoint", None), "_base_url"):
        return digest(f"{model.provider}:{model.name}", model._endpoint._base_url)[:12]
    return digest(str(getattr(model, "name", "")), places(model))[:12]


def elsewhere(text: str, model: str) -> str:
    """The key for the changed form that a model got of a text, if it never got the text itself."""
    return digest(text, model)[:12]


def text_for(function: object, text: str) -> str:
    """The task as a plain `str`, unless the function seems to hand it on to a pattern.

    Some libraries refuse a subclass of `str`. If the function runs a pattern after all, the text
    counts as changed, so that pattern is only shown fewer earlier turns.
    """
    if type(text) is not Task or text.delivery is None:
        return text
    return text if _may_hand_on(function, set()) else str.__str__(text)


def _may_hand_on(function: Any, seen: set[int]) -> bool:
    """Whether it, or a function that it wraps or refers to, names a way to run a pattern."""
    if id(function) in seen or len(seen) > _MOST_FUNCTIONS:
        return False
    seen.add(id(function))
    if isinstance(function, functools.partial):
        return any(_may_hand_on(each, seen) for each in (function.func, *function.args))
    owner = getattr(function, "__self__", function)
    function = function if hasattr(function, "__code__") else type(function).__call__
    if not isinstance(code := getattr(function, "__code__", None), types.CodeType):
        return False
    if not _HANDING_ON.isdisjoint(names := _names_in(code)):
        return True
    used = [function.__globals__.get(name) for name in names]
    used += [getattr(type(owner), name, None) for name in names]
    used += [value for _, value in closure_of(function).values()]
    return any(_may_hand_on(each, seen) for each in used if callable(each))


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset((code.co_name, *code.co_names, *code.co_freevars)).union(*inner)


def _deliveries_in(text: object) -> Iterator[tuple[str, str]]:
    """The deliveries whose text is in this text, whole and unchanged."""
    if isinstance(text, Task) and text.delivery is not None:
        yield text.delivery
    elif isinstance(text, Filled):
        for name, field in text.fields.items():
            if f"{{{name}}}" in text.template:
                yield from _deliveries_in(field)


def _label(above: list[Frame], target: Any, span: Span | None) -> tuple[object, bool]:
    """What tells a child from its siblings in every turn and process, and whether it is sure to."""
    if target is None or isinstance(target, str):
        return target, True
    owner: Any = next(frame for frame in above if frame.pattern is not None)
    if owner.places is None:
        owner.places = owner.pattern._places()
    if (place := owner.places(target)) is not None:
        return [place, span and span.name], True
    # It is not in the tree. Its models count, so that no two share what they were given.
    models = target._models() if hasattr(type(target), "_places") else [target] * (span is None)
    names = [model_key(model, owner.places) for model in models]
    return [span and span.name, span and span._occurrence, names], False
