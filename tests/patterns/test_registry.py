import pytest

from brain.authoring import _child as _names
from brain.errors import ConfigError
from brain.patterns import (
    Agent,
    Critique,
    Parallel,
    PatternChain,
    ReActAgent,
    quick,
    register,
    resolve,
)
from tests.parts import Do, echo_model

SPECIALISTS = ["researcher", "writer", "critic", "summarizer", "fact_checker"]


@pytest.fixture(autouse=True)
def own_names(monkeypatch):
    monkeypatch.setattr(_names, "_named", dict(_names._named))
    _names._installed.cache_clear()
    yield
    _names._installed.cache_clear()


@pytest.fixture
def entry_points(tmp_path, monkeypatch):
    info = tmp_path / "extras-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[brain.patterns]\nask = tests.parts:Ask\nwriter = tests.parts:Ask\nbad = tests.gone:X\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return info / "entry_points.txt"


def test_none_is_an_agent_and_a_pattern_is_itself():
    agent = Agent()
    assert isinstance(resolve(None), ReActAgent) and resolve(agent) is agent


@pytest.mark.parametrize(
    "name", ["react", "plan-and-execute", "reflexion", "tree-of-thoughts", *SPECIALISTS]
)
def test_each_built_in_name_makes_a_new_pattern_that_runs(name):
    assert resolve(name) is not resolve(name)
    result = PatternChain([name], model=echo_model()).run("x")
    assert result.ok and result.usage.model_calls


def test_an_unknown_name_is_a_config_error_and_a_key_error_that_lists_the_known():
    with pytest.raises(ConfigError, match=r"^No pattern is named 'bard'.*'writer'") as caught:
        resolve("bard")
    assert isinstance(caught.value, KeyError)


def test_a_registered_name_stands_for_a_child():
    register("shout", lambda: Do(str.upper), "Says it loudly.")
    assert quick("shout > shout").run("x").answer == "X"
    assert _names.descriptions()["shout"] == "Says it loudly."


def test_entry_points_add_names_but_built_in_ones_win(entry_points):
    assert type(resolve("ask")).__name__ == "Ask" and isinstance(resolve("writer"), Agent)
    with pytest.raises(ConfigError, match=r"could not be loaded from tests\.gone:X"):
        resolve("bad")


def test_discovery_is_cached(entry_points):
    resolve("ask")
    entry_points.unlink()
    assert "ask" in _names.descriptions()


@pytest.mark.parametrize(
    ("spec", "kind", "names"),
    [
        ("researcher>writer > critic", PatternChain, ["researcher", "writer", "critic"]),
        ("writer | summarizer", Parallel, ["writer", "summarizer"]),
        ("writer <-> critic", Critique, ["writer", "critic"] * 3),
    ],
)
def test_quick_composes_names(spec, kind, names):
    pattern = quick(spec, model=echo_model())
    assert type(pattern) is kind
    assert [child.trace.name for child in pattern.run("x").children] == names


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: quick(""), "empty name"),
        (lambda: quick("writer > > critic"), "empty name"),
        (lambda: quick("writer > critic | react"), "mixes connectors"),
        (lambda: quick("writer <-> critic > react"), "mixes connectors"),
        (lambda: quick("writer <-> critic <-> react"), "has 3"),
        (lambda: register("a > b", Agent), "cannot be named"),
        (lambda: register("mine", Agent()), "Pass its class"),
        (lambda: register("mine", str) or resolve("mine"), "must return a pattern"),
        (lambda: resolve(3), "its name or None"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()
