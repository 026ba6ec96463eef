"""One tool call inside a run: hooks, permission, approval, budget, the call, and its record.

The rule is that a tool runs only once it is permitted and approved, and that neither a resume nor
another try runs it again unasked, unless it is idempotent.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import json
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from typing import Any, Literal, Protocol

from brain._runtime.budget import Halt
from brain._runtime.call_keys import own_context, source_of
from brain._runtime.effects import TO_DO, EffectCall, choose, raise_recorded
from brain._runtime.events import announce, logger
from brain._runtime.frame import ALWAYS, UNTRUSTED, Frame, current_frame, mark, marks
from brain._runtime.ledger import plan_of
from brain._runtime.people import Timing, ask
from brain._runtime.record import OwnerError
from brain._runtime.result import PatternResult, is_rejection
from brain._runtime.spending import reserve
from brain._runtime.threads import TimedOut, in_thread, resolved
from brain._runtime.work import Work, through_hooks
from brain._values.checks import check_depth, name_of
from brain._values.messages import ToolCall
from brain._values.plain import clip, detached, snapshot, to_plain, to_text
from brain._values.span import ASIDES, DONE, OPEN, RUNNING, Span, arguments_text
from brain._values.task import Task, is_named, with_attachments
from brain._values.usage import TOOL_CALL
from brain.errors import ConfigError, RejectedError, ToolError, WrongTypeError
from brain.tools._names import Remote
from brain.tools._parameters import Parameters
from brain.tools._planned import planner_of

CHOICES = {"approve": None, "reject": None, "edit": "arguments", "always": None}
_OUTCOME = ("arguments", "refused", "timed_out", "reused", "data")  # notes on how a call went
_NAMED = 3  # how many untrusted sources one question names

MAX_ITEMS = 100_000  # that one call may yield
MAX_CHARS = 50_000_000


def call_tool(
    parent: Frame,
    tool: Callee,
    given: Any,
    *,
    from_model: bool,
    id: str = "",
    hooks: bool = True,
    for_code: bool = False,
) -> Span:
    """Make a call, or replay it from the record. Gives its span, which has any exception raised.

    Args:
        parent: The frame that makes the call.
        tool: What is called.
        given: The arguments.
        from_model: A model's arguments are checked, and it gets text back. Python code passes and
            gets objects.
        id: The id that the model gave its call.
        hooks: Whether to go through any `around_tool` hooks.
        for_code: The call is from code that a model wrote, so also keep its result as data.
    """
    shown = given if from_model else _shown(parent, given, _context_to_hide(parent))
    kind = "around_tool" if hooks and parent.scope.around_tool else "tool"
    span = parent.next(kind, tool.name, arguments_text(shown))
    if span._is_resumed and span._state != DONE and tool.function is refuse_removed:
        parent.halt = parent.diverged(f"there is no tool {tool.name!r} now for an unfinished call")
        raise parent.halt
    if id and span._state != DONE:
        span._note(call_id=id)
    try:
        if span._state != DONE and span.kind == "tool":
            _call(Work(parent, span), tool, given, from_model=from_model, for_code=for_code)
        elif span._state != DONE:
            call = ToolCall(tool.name, snapshot(given), id)
            _hooked(Work(parent, span), tool, call, from_model, for_code)
    except Exception as error:
        if span.exception is not error:
            raise
        with parent.run.lock:
            for meter in parent.scope.meters:
                meter.tool_errors += span._is_tool_error
    return span


def refuse_removed(**arguments: Any) -> None:
    raise ToolError("This tool has been removed.")


def text_of(span: Span) -> str:
    """A call's result as text for a model. Any attachments are on it, as they are on a task."""
    files = tuple(span._returned or ())
    return Task(span.answer).carrying(attachments=files) if files else span.answer


def edited(span: Span) -> dict[str, Any] | None:
    """The arguments that a call ran with, if a person changed them."""
    return snapshot(span._notes.arguments)  # type: ignore[no-any-return]


def identity(tool: Callee) -> str:
    """A name that tells a tool from others of the same name, and is the same in every process."""
    function: Any = tool.function
    if isinstance(function, Remote):
        return f"{function.server.name}: {name_of(function)}"
    return f"{tool.name}: {getattr(function, '__qualname__', name_of(function))}"


def label_of(span: Span) -> str:
    """A call as a person would write it, and short."""
    return clip(_label(span.name, edited(span) or json.loads(span.task)), 120)


class Callee(Protocol):
    """What a call needs of a `Tool`, which this module cannot import."""

    name: str
    function: Callable[..., Any]
    parameters: Parameters
    timeout: float | None
    approval: bool | Literal["untrusted"]
    idempotent: bool
    untrusted: bool
    undo: Callable[..., Any] | None
    serial: str
    _timing: Timing


class UnknownOutcome(ToolError):
    """A call began and was not seen to end. It may have taken effect, so it is not retried."""


def _hooked(frame: Work, tool: Callee, call: ToolCall, from_model: bool, for_code: bool) -> None:
    """Pass a call through the `around_tool` hooks. Each call that they make gets a span below."""
    span, made = frame.span, list[Span]()

    def keep_rejection() -> None:
        """Raise a person's rejection again, so that a hook can neither retry nor hide it."""
        if made and is_rejection(made[-1].exception):
            raise_recorded(made[-1])

    def make(call: ToolCall) -> str:
        keep_rejection()
        if call.name != tool.name:
            raise ConfigError(f"around_tool may change the arguments of {tool.name}, not its name.")
        options: Any = {"from_model": from_model, "id": span.call_id, "for_code": for_code}
        inner = call_tool(frame, tool, call.arguments, hooks=False, **options)
        made.append(inner)
        span._note(**{name: snapshot(getattr(inner._notes, name)) for name in _OUTCOME})
        return raise_recorded(inner).answer

    with frame:
        try:
            text = through_hooks(frame, "around_tool", call, make, str)
        finally:
            keep_rejection()
        if tool.untrusted and not made:  # a hook has answered for it, as from a cache
            mark(frame, UNTRUSTED, label_of(span))
        span.answer, span.ok = text, True
        if made and text == made[-1].answer:
            # Any attachments, or the object that Python code gets.
            span._returned = made[-1]._returned
        elif not from_model:
            span._returned = text
        elif made:
            span._returned = _files_kept(made[-1], text) or None
        if for_code and not (made and made[-1].ok and text == made[-1].answer):
            was_text = isinstance(span._notes.data, str)
            span._note(data=text if was_text else data_in(text, tool.function))


def _files_kept(call: Span, text: str) -> list[Any]:
    """Those of a call's attachments that go with the text which a hook gave in its place."""
    return [
        file
        for file in call._returned or ()
        if (is_named(file, text) if is_named(file, call.answer) else call.answer in text)
    ]


def _call(frame: Work, tool: Callee, given: Any, *, from_model: bool, for_code: bool) -> None:
    """Check, approve and run a call, and put its result on its span."""
    span, context = frame.span, None if from_model else _context_to_hide(frame)
    with EffectCall(frame) as call, frame:
        for meter in frame.scope.meters if span._state == OPEN else ():
            meter.check_tool_errors()
        announce(frame)
        if span._is_resumed:  # a resume enters the call again
            span._note(refused=None, timed_out=False, data=None)
        arguments = tool.parameters.check(given) if from_model else given
        verdict, planner = _ask_permits(frame, tool, arguments), planner_of(tool)
        if frame.scope.tries:
            asked, hidden = tool.parameters.with_defaults(arguments), _context_to_hide(frame)
            parts = {name: v for name, v in asked.items() if v is not hidden or v is None}
            written = given if from_model else None
            is_due_again = planner.is_due_again if planner else None
            call.join(
                identity(tool), source_of(tool.function), lambda: parts, written, is_due_again
            )
        if tool.idempotent or (value := call.reuse()) is TO_DO:
            arguments = _approved(frame, tool, arguments, context, verdict, call.shared_question)
            value = _make(frame, call, tool, arguments, context, from_model, for_code)
        elif planner and call.effect and (plan := plan_of(call.effect.last)):
            value = planner.as_reused(plan, value)
        if from_model and isinstance(value, PatternResult):
            value = value.raise_for_error().answer
        if type(value) is not str and (mixed := with_attachments(value)) is not None:
            span.answer, span.ok, span._returned = str.__str__(mixed), True, list(mixed.attachments)
        else:
            span.answer, span.ok = to_text(value), True
        storable, what = frame.run.record.storable, f"the result of the tool {tool.name}"
        if for_code:
            # Data with attachments inside is still data to the code.
            is_text = span._returned and (isinstance(value, str) or span.answer != to_text(value))
            span._note(data=storable(span.answer if is_text else as_data(value), what))
        if not from_model:
            span._returned = storable(value, what)
        if call.effect is not None and not tool.idempotent:
            try:
                call.keep(storable(value, what, strict=True) if from_model else span._returned)
            except WrongTypeError:
                call.keep(span.answer)


def _make(
    frame: Frame,
    call: EffectCall,
    tool: Callee,
    arguments: dict[str, Any],
    context: Any,
    from_model: bool,
    for_code: bool,
) -> Any:
    """What the tool gives, or what a person says that an earlier start of it gave."""
    span, value = frame.span, TO_DO
    undo = tool.undo and _prepare_undo(frame, tool, arguments, context)
    can_repeat = tool.idempotent or planner_of(tool)
    if not can_repeat and (span._state != OPEN or call.effect is not None):
        shown = _shown(frame, arguments, context)
        value = call.ask_outcome(_label(tool.name, shown), shown)
        if for_code and value is not TO_DO:
            value = data_in(value, tool.function)
    if value is TO_DO:
        if span._state == OPEN:
            reserve(frame, TOOL_CALL)
        if not tool.idempotent:
            call.begin()
        else:
            span._state, frame.safe_halts = RUNNING, Halt
            if undo:  # so that it is undone, if a crash comes and the run is then given up
                frame.write(commit=True)
    try:
        if value is TO_DO:
            frame.is_read_by_model = from_model and not for_code
            value = _execute(frame, tool, arguments, from_model=from_model)
    finally:
        if tool.untrusted and frame.halt is None:  # an error's text is untrusted too
            mark(frame, UNTRUSTED, label_of(span))
    if undo and not planner_of(tool):
        result = frame.run.record.storable(detached(value), f"the result of {tool.name}")
        span._note(undo={**undo, "result": result})
    return value


def _approved(
    frame: Frame, tool: Callee, arguments: dict[str, Any], context: Any, verdict: str, shared: str
) -> dict[str, Any]:
    """The arguments to run with, once any approver has agreed. `verdict` is that of the permits.

    A person may edit them, and the permits are then asked again.
    """
    wanted = verdict == "ask" or (tool.approval and tool.approval != UNTRUSTED)
    warning = _untrusted_warning(frame, tool) if tool.approval or frame.span._notes.because else ""
    # A question that was put to someone stands, even if the Runner that resumes would not ask.
    must_ask = warning or "approval" in frame.counts
    if not must_ask and (not wanted or identity(tool) in marks(frame, ALWAYS)):
        return arguments
    if not frame.in_run:
        raise ConfigError(f"{tool.name} needs approval, so call it inside a pattern's run().")
    if not frame.run.record.is_before_owners:  # its questions, which stand, showed no defaults
        arguments = _as_first_shown(frame, tool, arguments)
    plain, problem = _shown(frame, arguments, context), ""
    while True:
        shown = {
            "question": f"{problem}{warning}Allow {_label(tool.name, plain)}?",
            "draft": plain,
            "choices": CHOICES,
            "tool": tool.name,
            "arguments": plain,
        }
        decision = ask(frame, "approval", shown, timing=tool._timing, by_place=True, shared=shared)
        if decision["decision"] == "always":
            mark(frame, ALWAYS, identity(tool))
        if decision["decision"] in ("approve", "always"):
            return arguments
        if decision["decision"] == "reject":
            frame.span._note(refused="rejected")
            why = f": {decision['text']}" if decision.get("text") else "."
            raise RejectedError(f"A person rejected this call of {tool.name}{why}")
        kept = {name: v for name, v in arguments.items() if name not in decision["arguments"]}
        try:
            changed = kept | tool.parameters.check(decision["arguments"], partial=True)
        except ToolError as error:
            problem = f"The edit was not used. {error} "
            continue
        frame.span._note(arguments=_shown(frame, changed, context))
        _ask_permits(frame, tool, changed)
        return changed


def _as_first_shown(frame: Frame, tool: Callee, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments with their defaults. One that a factory makes, such as an id, is made once."""
    if made := [name for name in tool.parameters.made_anew if name not in arguments]:
        defaults = choose("defaults", "", lambda: tool.parameters.made_defaults(made))
        arguments = arguments | defaults
    return tool.parameters.with_defaults(arguments)


def _ask_permits(frame: Frame, tool: Callee, arguments: dict[str, Any]) -> str:
    """Give "ask" if any permit says so, or else "allow". Any other verdict raises a denial."""
    strictest = "allow"
    for permit in frame.scope.permits:
        try:
            verdict = resolved(
                permit(tool.name, snapshot(tool.parameters.with_defaults(arguments)))
            )
        except Exception as error:
            logger().warning("permit raised, so the call is denied", tool=tool.name, error=error)
            verdict = "deny"
        if verdict not in ("allow", "ask", "deny"):
            logger().warning(
                'permit must give "allow", "deny" or "ask", so the call is denied',
                tool=tool.name,
                got=type(verdict).__name__,
            )
        if verdict not in ("allow", "ask"):
            frame.span._note(refused="denied")
            raise ToolError(f"This call of {tool.name} was denied: it is not permitted.")
        strictest = "ask" if verdict == "ask" else strictest
    return strictest


def _untrusted_warning(frame: Frame, tool: Callee) -> str:
    """What to tell a person, if the call needs approval because the run read untrusted text.

    It is kept on the span, so that a resume asks in the same words.
    """
    span = frame.span
    is_new = span._state == OPEN and "approval" not in frame.counts
    if tool.approval == UNTRUSTED and is_new and (sources := marks(frame, UNTRUSTED)):
        more = f", and {len(sources) - _NAMED} more" if len(sources) > _NAMED else ""
        named = ", ".join(sources[-_NAMED:])
        span._note(because=f"This run has read untrusted text, from {named}{more}. ")
    return span._notes.because


def _prepare_undo(frame: Frame, tool: Callee, arguments: dict[str, Any], context: Any) -> Any:
    """Record before the call what its undo will need. The result is added afterwards."""
    private = [name for name, v in arguments.items() if v is context and context is not None]
    given = {name: detached(v) for name, v in arguments.items() if name not in private}
    given = frame.run.record.storable(given, f"the arguments of {tool.name}")
    undo = {"tool": identity(tool), "object": tool.serial, "arguments": given, "context": private}
    undo["source"] = source_of(tool.function)
    earlier = frame.span._notes.undo or {}
    undo["id"] = earlier.get("id") or frame.place
    if "target" in earlier:  # the plan that it had stored
        undo = earlier | undo
    if whose := own_context(frame):
        undo["whose"] = whose
        frame.run.record.keep_context(whose, frame.scope.context)
    frame.span._note(undo=undo)
    frame.run.record.undoable[tool.serial] = tool
    with frame.run.lock:
        if frame.run.ledger is not None:
            frame.run.ledger.add(frame.span)
    return undo


def _execute(frame: Frame, tool: Callee, arguments: dict[str, Any], *, from_model: bool) -> Any:
    """Run the tool's function, within its timeout."""

    def work() -> Any:
        value = resolved(tool.function(*args, **kwargs))
        return _collected(value, tool.name, for_model=from_model)

    try:
        args, kwargs = tool.parameters.spread(arguments)
        return _with_timeout(tool, work)
    except UnknownOutcome:
        frame.span._note(timed_out=True)
        raise
    except OwnerError:
        raise
    except ConfigError as error:
        # The library raises `ConfigError` for a bad argument too. If a model chose the arguments,
        # tell the model, and let the run go on.
        has_steps = any(entry.kind not in ASIDES for entry in frame.span._entries)
        if from_model and not has_steps and not isinstance(tool.function, Remote):
            raise ToolError(str(error)) from error
        raise


def _with_timeout(tool: Callee, work: Callable[[], Any]) -> Any:
    if tool.timeout is None:
        return work()
    try:
        return in_thread(work, tool.timeout)
    except TimedOut:
        raise UnknownOutcome(
            f"{tool.name} timed out after {tool.timeout:g} seconds. It may still take effect."
        ) from None


def _collected(value: Any, tool: str, *, for_model: bool) -> Any:
    """What a tool yields, as a list, so that its work is done within its call.

    Other iterators, such as a cursor or a file, are read only for a model. Python code can read
    them itself.
    """
    plain, awaited = (Iterator, AsyncIterator) if for_model else (Generator, AsyncGenerator)
    if not isinstance(value, (plain, awaited)):
        return value
    items: list[Any] = []
    frame, size = current_frame(), 0

    def add(item: Any) -> None:
        nonlocal size
        if frame is not None:
            frame.check(in_flight=True)
        size += len(item if isinstance(item, bytes | bytearray) else to_text(item))
        if len(items) == MAX_ITEMS or size > MAX_CHARS:
            limit = f"{MAX_CHARS:,} characters" if size > MAX_CHARS else f"{MAX_ITEMS:,} items"
            raise ToolError(f"{tool} yielded over {limit}. Ask for less.")
        items.append(item)

    async def add_all(source: AsyncIterator[Any]) -> None:
        async for item in source:
            add(item)

    if isinstance(value, plain):
        for item in value:
            add(item)
    else:
        resolved(add_all(value))
    return items


def _context_to_hide(frame: Frame) -> Any:
    """The run's context, which is hidden where it is passed as an argument.

    A number is not hidden: Python shares small ones, so a context of 250 would hide any 250.
    """
    context = frame.scope.context
    return None if isinstance(context, int | float) and frame.run.record.format > 1 else context


def _shown(frame: Frame, arguments: dict[str, Any], context: Any) -> dict[str, Any]:
    """The arguments as they are shown to a person and stored, with the run's context hidden."""
    plain = functools.partial(to_plain, merge_keys=frame.run.record.is_before_owners)
    return {
        name: "<context>" if value is context and context is not None else plain(value, to_text)
        for name, value in arguments.items()
    }


def _label(name: str, shown: Any) -> str:
    pairs = (f"{k}={v!r}" for k, v in shown.items()) if isinstance(shown, dict) else [repr(shown)]
    return f"{name}({', '.join(pairs)})"


# A tool's result as data, for code that a model has written.


_MAX_DEPTH = 50


@functools.cache
def _plain_types() -> tuple[type, ...]:
    """The types that a model's code gets as they are."""
    from datetime import date, datetime, timedelta
    from decimal import Decimal

    return str, int, float, bool, type(None), bytes, Decimal, date, datetime, timedelta


def as_data(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """A result in Python's own types, for a model's code, which has none of the program's classes.

    A record becomes a dict, and any other object its text. A set becomes a sorted list, since its
    order would differ from one process to the next.
    """
    if type(value) in _plain_types():
        return value
    if id(value) in inside or len(inside) > _MAX_DEPTH:
        return "..."
    inside = (*inside, id(value))
    if isinstance(value, dict):
        return {_key(key): as_data(item, inside) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [as_data(item, inside) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _with_types(to_plain(value, to_text, as_declared=True), value)


def _with_types(data: Any, value: Any) -> Any:
    """The JSON `data` of a value, with the numbers, dates and keys that became text put back.

    It starts from the JSON, so that what a record's class hides or rewrites stays so.
    """
    value = value.value if isinstance(value, enum.Enum) else value
    if getattr(type(value), "__pydantic_root_model__", False):
        return _with_types(data, value.root)
    if isinstance(data, str):
        return value if type(value) in _plain_types() and data in _texts_of(value) else data
    if isinstance(data, list) and isinstance(value, set | frozenset):
        items = {text: item for item in value for text in _texts_of(item)}
        return [_with_types(item, items.get(str(item))) for item in data]
    if isinstance(data, list) and isinstance(value, list | tuple) and len(data) == len(value):
        typed = map(_with_types, data, value)
        return list(typed) if isinstance(value, list) else tuple(typed)
    if isinstance(data, dict) and isinstance(value, Mapping):
        keys = {text: key for key in value for text in _texts_of(key)}
        pairs = ((keys.get(text, text), item) for text, item in data.items())
        return {_key(key): _with_types(item, value.get(key)) for key, item in pairs}
    if isinstance(data, dict):
        names = _names_by_key(type(value))
        return {k: _with_types(v, getattr(value, names.get(k) or k, None)) for k, v in data.items()}
    return data


def _texts_of(value: Any) -> set[str]:
    """How we write a single value in JSON, and how pydantic does."""
    texts = {str(to_plain(value, to_text))}
    if type(value) is not str and "pydantic" in sys.modules:
        from pydantic_core import to_jsonable_python

        with contextlib.suppress(ValueError, TypeError):
            texts.update(to_jsonable_python({value: 0}))
    return texts


def _names_by_key(cls: Any) -> dict[str, str]:
    """The name of each field that a msgspec or pydantic class may write under another."""
    if hasattr(cls, "__struct_fields__"):
        return dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
    fields = getattr(cls, "__pydantic_fields__", {})
    return {
        f.serialization_alias: n for n, f in fields.items() if f.serialization_alias not in fields
    }


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    return to_text(key) if isinstance(data := as_data(key), dict | list) else data


def data_in(text: str, function: object) -> Any:
    """The data for a text that a hook or a person gave in place of `function`'s result."""
    if getattr(function, "__annotations__", {}).get("return") in (str, "str"):
        return text
    try:
        check_depth(text)
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
