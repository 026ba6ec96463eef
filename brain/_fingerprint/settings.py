"""Which parts of an object of this library, or of another, decide what a pattern answers."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from brain._mcp import Address
from brain._values.plain import is_subclass, state_of
from brain._values.recipe import Remembered, arguments, as_given, recipe_of, same
from brain._values.secrets import is_secret
from brain.authoring import Child, DeclaredPattern
from brain.authoring._child import Named, is_built_in, named
from brain.parsing import parse_approval
from brain.patterns._debate import conclusion
from brain.patterns._plan_execute import read_plan

_CREDENTIALS = re.compile(r"(?<=//)[^/]*@|\?.*")
_ADDRESS = re.compile(r" at 0x\w+")


def of_ours(value: object) -> dict[str, Any]:
    """All attributes, but for logs, connections, and settings that change no answer."""
    for cls in type(value).__mro__:
        if cls.__module__.startswith("brain.") and (pick := _OURS.get(cls.__name__)):
            return as_first_released(value, pick(value))
    return as_first_released(value, state_of(value))


def as_first_released(value: object, state: dict[str, Any]) -> dict[str, Any]:
    """Stored batches are found by the hash, so what a built-in has gained since must not change it.

    The attributes of the first release count, and a newer setting only where it was given.
    """
    state.pop("_recipe", None)
    cls = type(value)
    first = _first_names(cls, _FIRST_OF_PARTS)
    if first and attrs.has(cls) and cls.__module__.startswith("brain."):
        defaults = {f.name: _default(f, value) for f in attrs.fields(cls) if f.name not in first}
        return {k: v for k, v in state.items() if k not in defaults or not same(v, defaults[k])}
    calls = recipe_of(value).calls if isinstance(value, Remembered) else ()
    call = next((c for c in calls if c.cls.__module__.startswith("brain.")), None)
    if call and (first := _first_names(call.cls, _FIRST_OF_PARTS)):
        old = first | _first_names(call.cls, _FIRST_ARGUMENTS)
    elif call := next((c for c in calls if _is_built_in(c.cls)), None):
        old = first = {"name", "model", *_FIRST.get(call.cls.__name__, "").split()}
    else:
        return state
    state = {k: v for k, v in state.items() if k in first or k not in call.attributes}
    state |= {k: v for k, v in arguments(value, call).items() if k not in old}
    if isinstance(value, DeclaredPattern):
        state |= _FIRST_VALUES.get(call.cls.__name__, lambda _: {})(value)
        state = {k: v for k, v in state.items() if k not in _RENAMED.get(call.cls.__name__, ())}
        # These were no attributes until they were assigned.
        extra = _SUPERVISOR_PROMPTS if call.cls.__name__ == "Supervisor" else ("invariants",)
        state |= {k: v for k, v in recipe_of(value).assigned.items() if k in extra}
    # These look a name up at each run, so it stands for what is registered under it now.
    looked_up = [state.get("pattern"), *(state.get("routes") or {}).values()]
    if names := [n for n in looked_up if type(n) is Named and not is_built_in(n)]:
        state["registered"] = [named(name).pattern for name in names]
    return state


def _default(field: Any, owner: object) -> object:
    made = field.default
    return made.factory(*[owner] * made.takes_self) if hasattr(made, "factory") else made


def _first_names(cls: type, table: dict[str, str]) -> set[str]:
    ours = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("brain."))
    return {name for base in ours for name in table.get(base, "").split()}


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(
        ("brain.patterns.", "brain._runner")
    ) and not cls.__name__.startswith("_")


def _described(team: list[Child]) -> dict[str, Any]:
    return {"descriptions": {member.name: member.description for member in team}}


def _swarm(swarm: Any) -> dict[str, Any]:
    start = swarm.start if isinstance(swarm.start, str) else swarm.agents[0].name
    dispatcher = swarm.start if isinstance(swarm.start, Child) else None
    return {"start": start, "dispatcher": dispatcher, **_described(swarm.agents)}


def _supervisor(it: Any) -> dict[str, Any]:
    prompts = {name: as_given(getattr(it, name)) for name in _SUPERVISOR_PROMPTS}
    return {"_prompts": prompts, **_described(it.workers)}


_SUPERVISOR_PROMPTS = ("prompt", "last_step_prompt", "repair_prompt")
_RENAMED = {
    "Critique": ("critic",),
    "Supervisor": _SUPERVISOR_PROMPTS,
    "Workflow": ("nodes", "node_options", "edges", "routes", "entries", "invariants"),
}
# The attributes of the first release that a pattern now keeps in another form, or not at all.
_FIRST_VALUES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Blackboard": lambda it: _described(it.experts),
    "Critique": lambda it: {
        "critics": it.critic,
        "approved": it.approved or parse_approval,
        "quorum": it.quorum or len(it.critic),
    },
    "Debate": lambda it: {"key": it.key or conclusion},
    "Parallel": lambda it: {"min_ok": it.min_ok or len(it.branches)},
    "PlanExecute": lambda it: {"plan_parser": it.plan_parser or read_plan},
    "RAGAgent": lambda it: {"preamble": tuple(it._preamble())},
    "Supervisor": _supervisor,
    "Swarm": _swarm,
    "Vote": lambda it: {"voters": it._distinct_voters(), "n": it._most_votes()},
    "Workflow": lambda it: {
        "_invariants": it.invariants,
        **dict(zip(("_nodes", "_edges", "_routes", "_entries"), it._resolved(), strict=True)),
    },
}
_FIRST = {
    "Agent": "instructions memory output repair_prompt",
    "Blackboard": "controller controller_prompt descriptions experts max_rounds prompt",
    "Critique": "approved critic critics generator max_rounds quorum review_prompt revise_prompt",
    "Debate": "debaters judge judge_prompt key prompt rounds",
    "Fallback": "accept patterns",
    "Guard": "after before on_violation pattern",
    "HITL": "expires max_revisions pattern prompt question reviewer",
    "Loop": "body max_iterations until",
    "Map": "max_workers pattern prompt reduce split",
    "Parallel": "branches max_workers min_ok prompt synthesizer",
    "PatternChain": "_checked patterns stop_on_failure transform_fn",
    "PatternRouter": "default route_fn routes",
    "PlanExecute": "answer_prompt executor max_replans max_steps plan_parser "
    "plan_prompt planner step_prompt stop_on_error synthesizer tools",
    "RAGAgent": "cutoff nothing_found preamble prompt retriever top_k",
    "ReActAgent": "instructions last_step_prompt max_result_chars max_steps memory "
    "output prompt repair_prompt tools",
    "ReflexionAgent": "evaluate_prompt evaluator lessons max_iterations namespace "
    "pattern recall_prompt reflect_prompt retry_prompt "
    "sources_prompt threshold",
    "Retry": "accept attempts backoff pattern",
    "Runner": "budget max_concurrency max_depth max_threads on_event pattern permit store "
    "cache tags",
    "Supervisor": "_prompts descriptions instructions last_step_prompt max_steps "
    "prompt repair_prompt workers",
    "Swarm": "agents descriptions dispatch_prompt dispatcher max_handoffs prompt start",
    "TreeOfThoughts": "beam breadth depth evaluate_prompt evaluator max_workers "
    "propose_prompt proposer solved",
    "Vote": "key max_workers n score voters",
    "Workflow": "_edges _entries _invariants _nodes _routes invariants max_steps "
    "max_workers reducers",
}
_FIRST_OF_PARTS = {
    "_Classifier": "labels model prompt",
    "Budget": "model_calls seconds tokens tool_calls usd",
    "Conversation": "id max_tokens",
    "HostedModel": "_endpoint _row extra max_tokens name price provider temperature",
    "Index": "content embedder",
    "Local": "_setup max_tokens name seed temperature",
    "Message": "_remembered echo is_error role text tool_call_id tool_calls",
    "Price": "cached input output",
    "Recorded": "model",
    "Reply": "cut_off echo text tool_calls usage value",
    "ScriptedModel": "name replies usd",
    "SemanticMemory": "_index",
    "Tool": "approval function idempotent spec timeout",
    "ToolCall": "arguments id name",
    "ToolSpec": "description name parameters",
    "Usage": "cached_tokens input_tokens model_calls output_tokens reasoning_tokens tool_calls usd",
}
# Arguments of the first release that count through another attribute, or not at all.
_FIRST_ARGUMENTS = {
    "Conversation": "store",
    "HostedModel": "api_key base_url headers max_reply_bytes max_retries requests_per_minute "
    "timeout",
    "Index": "path",
    "Local": "context_size threads",
    "Recorded": "mode path",
    "SemanticMemory": "embedder path",
    "Tool": "description name schema",
}


def _without(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {k: v for k, v in state_of(value).items() if k not in names}


def _only(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {k: v for k, v in state_of(value).items() if k in names}


def _naming_nobody(name: str, pick: Callable[[Any], dict[str, Any]]) -> Any:
    """Where no owner is named, earlier releases had the name "default"."""
    return lambda value: {
        k: "default" if k == name and v is None else v for k, v in pick(value).items()
    }


def _index(index: Any) -> dict[str, Any]:
    collection, content = index._collection, hashlib.sha256()

    def read(db: Any) -> None:
        for row in db.execute(
            "SELECT d.id, d.source, d.metadata, p.text, p.metadata FROM documents d "
            "JOIN passages p ON p.document = d.key ORDER BY d.id, p.key"
        ):
            content.update(ascii(row).encode())

    collection.database.read(read)
    own = _without("_collection")(index)
    return {**own, "content": content.hexdigest(), "embedder": collection.embedder.given}


_OURS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Address": lambda it: {"where": it.command or _CREDENTIALS.sub("", it.url)},
    "Child": _only("name", "target"),
    "Conversation": _naming_nobody("id", _without("_turns")),
    "Endpoint": lambda it: {"url": _CREDENTIALS.sub("", it._base_url or "")},
    "Index": _index,
    "Key": _only(),
    "MCP": _only("_address"),
    "Provider": _only("prefix"),
    "Recorded": _only("model"),
    "ReflexionAgent": _naming_nobody("namespace", state_of),
    "Runner": _without("store", "on_event", "max_concurrency", "_unfinished", "cache", "tags"),
    "ScriptedModel": _without("calls"),
    "SemanticMemory": _without("_index"),
    "Setup": _without("threads"),
    "Store": _only(),
    "_Tools": _naming_nobody("_namespace", state_of),
    "Tool": _only("function", "spec", "timeout", "approval", "idempotent"),
}


def keys_inside(value: Any) -> list[object]:
    """The credentials that an object keeps where its settings are not looked for."""
    cls = type(value)
    if isinstance(value, Address):
        return [*value.secrets()]
    if cls.__module__.startswith("pydantic") and hasattr(cls, "get_secret_value"):
        return [value.get_secret_value()]
    if cls.__module__.startswith(("requests.", "httpx")) and isinstance(value, Mapping):  # headers
        return [item for name, item in value.items() if is_secret(name, item)]
    if cls.__module__.startswith("httpx") and hasattr(cls, "auth"):  # a client
        login = vars(value.auth) if value.auth else {}
        logins = [part for part in login.values() if isinstance(part, str | bytes)]
        return [*keys_inside(value.headers), *value.params.values(), *logins]
    return []


_TOLD_BY_REPR = {"datetime", "decimal", "fractions", "operator", "uuid", "zoneinfo"}


def of_standard(value: Any) -> object:
    """The standard library's values count. Its locks, queues, files and clocks do not."""
    cls = type(value)
    if cls.__module__ in _TOLD_BY_REPR or cls in (range, slice, complex):
        return _ADDRESS.sub("", repr(value))
    if isinstance(value, re.Pattern):
        return value.pattern, int(value.flags)
    if is_subclass(cls, "pathlib", "PurePath"):
        return str(value)
    if is_subclass(cls, "string", "Template") or is_subclass(cls, "argparse", "Namespace"):
        return vars(value)
    if isinstance(value, property):
        return value.fget
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if cls.__module__ == "functools":  # partial, lru_cache, cached_property
        return [getattr(value, name, None) for name in ("func", "args", "keywords", "__wrapped__")]
    return None


def of_installed(value: Any) -> object:
    """The data of an array or a table, and otherwise the public attributes."""
    cls = type(value)
    if is_subclass(cls, "numpy", "ndarray") or is_subclass(cls, "numpy", "generic"):
        return value.tolist() if value.dtype.hasobject else (value.shape, value.tobytes())
    if is_subclass(cls, "pandas", "DataFrame") or is_subclass(cls, "pandas", "Series"):
        return value.to_csv()
    return {name: part for name, part in state_of(value).items() if not name.startswith("_")}
