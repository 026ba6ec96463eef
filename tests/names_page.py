"""Makes the manual's page of public names from the docstrings.

`scripts/fill_names.py` reads that page's lines when the site is built, so change the two together.
"""

import importlib
import re
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference" / "names.md"
OPENING = """\
# Public names

Every public name, by module. In the site that `make docs` builds, this page also has each one's
signature, whole docstring and methods. `help(name)` gives the same.

<!-- Made by `python -m tests.test_public_api`. -->
"""
# A name is explained under a heading of its own, or else where this says, or else on the page of
# its module. One that is not named even there has only its docstring.
PLACES = {
    "attachments.md": "Attachment",
    "background.md#new-code-under-waiting-runs": "Changed changed",
    "background.md#events": "wait_for",
    "changing.md": "replace settings",
    "code-agent.md": "CodeAgent",
    "durable.md#failures-and-changed-code": "ChangedCodeError",
    "durable.md#guarantees": "RunBusyError StoreError",
    "durable.md#looking-after-runs": "UnknownRunError",
    "durable.md#people": "RejectedError",
    "durable.md#what-is-stored": "StoreFormatError",
    "local-model.md": "Local",
    "long-running.md#your-own-policy": "Transcript compact",
    "mcp.md": "MCP",
    "patterns.md#children": "BrainError ChainStepRecord ConfigError",
    "patterns.md#names": "UnknownPatternError quick register resolve",
    "patterns.md#patternchain": "Handover TransformFn",
    "patterns.md#patternrouter": "RouteFn classify",
    "results.md": "PatternError PatternResult Span Step Usage",
    "batches.md": "iter_batch run_batch",
    "clouds.md": "ProviderEmbedder",
    "running.md": "Budget Event Runner",
    "testing.md#record-once-replay-for-free": "Recorded ReplayError",
    "tools.md": "ToolError Tools",
    "tuning.md": "Tuned tune",
    "values.md": "Value WrongTypeError",
    "workflow.md": "END Workflow",
    "answering.md#ragagent": "RAGAgent",
    "answering.md#reflexionagent": "ReflexionAgent",
}
PAGE_OF_MODULE = {
    "models": "models.md",
    "tools": "tools.md",
    "retrieval": "documents.md",
    "memory": "memory.md",
    "stores": "durable.md",
    "parsing": "parsing.md",
    "display": "watching.md",
    "evals": "evals.md",
    "serving": "serving.md",
    "testing": "testing.md",
    "errors": "models.md",
    "authoring": "custom.md",
    "authoring.checks": "custom.md#a-combinator",
}
NAMES_ONLY = {"authoring.checks"}  # small helpers, which only the built site describes


def exports(module):
    """A module's `__all__`, or if it has none, all the classes that it defines."""
    found = importlib.import_module(f"brain.{module}")
    own = [k for k, v in vars(found).items() if getattr(v, "__module__", "") == found.__name__]
    return getattr(found, "__all__", sorted(own))


def place_of(name):
    for place, names in PLACES.items():
        if name in names.split():
            return place
    for page in sorted(PAGE.parent.glob("*.md")):
        if f"\n## {name}\n" in page.read_text("utf-8"):
            return f"{page.name}#{name.lower()}"
    for module, place in PAGE_OF_MODULE.items():
        if name in exports(module):
            text = (PAGE.parent / place.split("#")[0]).read_text("utf-8")
            named = re.search(rf"[`.]{name}[`(.]|import .*\b{name}\b", text)
            return place if named else None
    raise LookupError(f"No page explains {name}. Give it a heading, or add it to PLACES.")


def first_sentence(member):
    assert member.docstring, f"{member.path} is public, so it needs a docstring."
    paragraph = " ".join(member.docstring.value.split("\n\n")[0].split())
    return re.split(r"(?<=\.) ", paragraph)[0]


def label(name):
    place = place_of(name)
    return f"[`{name}`]({place})" if place else f"`{name}`"


def homes(modules):
    """The module under which each name is described, since several may export it."""
    mostly_borrowed = ["patterns", "patterns.compose", "authoring", "testing"]
    found = dict.fromkeys(["Attachment", "Usage"], "patterns")
    for module in [*sorted(set(modules) - set(mostly_borrowed)), *mostly_borrowed]:
        for name in exports(module):
            found.setdefault(name, module)
    return found


def names_page(modules):
    package, home_of = griffe.load("brain", search_paths=[ROOT]), homes(modules)
    lines = [OPENING]
    for module in sorted(modules, key=lambda module: (module != "patterns", module)):
        names = sorted(exports(module), key=lambda name: (name.lower(), name))
        lines += [f"## brain.{module}", ""]
        if borrowed := [f"`{name}`" for name in names if home_of[name] != module]:
            lines += [f"Also exports {', '.join(borrowed)}.", ""]
        own = [name for name in names if home_of[name] == module]
        about = {name: first_sentence(package[f"{module}.{name}"]) for name in own}
        if module in NAMES_ONLY:
            lines.append(f"It has {', '.join(map(label, own))}.")
        else:
            lines += [f"- {label(name)}: {about[name]}" for name in own]
        lines.append("")
    return "\n".join(lines)
