"""`str(pattern)` is the Python that builds it."""

import dataclasses
import functools
import pprint
import random
import typing

import pytest

from brain import memory, models, stores
from brain import patterns as p
from brain.patterns import BasePattern, PatternResult, Runner, replace, settings, tool
from brain.testing import ScriptedModel
from tests import catalogue
from tests.catalogue import AGENTS, COMBINATORS, Obliging


@dataclasses.dataclass
class Invoice:
    total: int


@tool(approval=True)
def pay(amount: int):
    return "paid"


def words(input):
    return input.split()


def choose(words):
    return p.END


NAMES = {name: getattr(m, name) for m in (p, models, memory, stores) for name in m.__all__}
NAMES |= {**vars(catalogue), **globals(), "Literal": typing.Literal, "partial": functools.partial}


@pytest.mark.parametrize("seed", range(60))
def test_a_random_tree_is_rebuilt(seed):
    rng = random.Random(seed)
    tree = rng.choice(list(AGENTS.values()))()
    for _ in range(rng.randint(1, 2)):
        tree = rng.choice(list(COMBINATORS.values()))(tree)
    again = eval(str(tree), NAMES)
    assert (str(again), settings(again)) == (str(tree), settings(tree))
    first, second = (Runner(each, model=Obliging()).run("x") for each in (tree, again))
    assert (first.answer, first.usage) == (second.answer, second.usage)


@pytest.mark.parametrize(
    "code",
    [
        "Loop([PatternRouter({1: 'writer', (2, 3): str.upper}, route_fn=only)], max_iterations=3)",
        "Agent(output=list[Invoice], memory=Conversation(id='a', max_tokens=9))",
        "Agent(output=Literal['a.b', 'see x.y'] | None)",
        "Agent(output={'type': 'string'}, model=['local', ScriptedModel(['Hi'], usd=1)])",
        "Agent(model=OpenAIChat('m', temperature=0, price=Price(input=1, output=2)))",
        "Agent('Say \"it\\'s\".\\n', model=Recorded('local', path='replies.json'))",
        "ReActAgent([pay, tool(look_up, timeout=5), Agent('Ask.').as_tool(name='ask')])",
        "ReActAgent({'find': partial(look_up, task='x')})",
        "Map(str.upper, split=str.split, reduce='-'.join)",
        "PatternRouter({'a': str}, route_fn=classify({'a': 'All.'}, model='local'))",
        "RAGAgent(Index(), preamble=[Message(role='system', text='Hi')])",
        "Runner(HITL(expires=float('inf')), budget=Budget(usd=0.5), store='runs.db')",
        "PatternChain([('tidy', str.strip), ('write', 'writer')])",
        "Swarm({'a': (Agent(), 'Sells.'), 'b': 'critic'}, start='b')",
    ],
)
def test_it_reads_as_it_was_written(code):
    printed = str(eval(code, NAMES))
    assert printed == code
    assert str(replace(eval(code, NAMES), {})) == printed


def test_a_workflow_is_rebuilt_with_its_graph():
    flow = p.Workflow(max_steps=9)
    flow.node(timeout=5)(words)
    flow.route("words", to=[p.END, "ask"])(choose)
    flow.add_node("ask", p.Agent("Ask."), input="words").set_entry("words")
    again = eval(str(flow), NAMES)
    assert (again.run("a b").value, again.to_mermaid()) == (
        flow.run("a b").value,
        flow.to_mermaid(),
    )


class Own(BasePattern):
    def __init__(self, password, key="name", **options):
        pass

    def run(self, task, **kwargs):
        return PatternResult(task)


def test_no_key_or_password_is_shown():
    model = models.OpenAIChat(
        "m",
        api_key="hush",
        base_url="https://host/v1?api-key=hush",
        headers={"X-Proxy-Token": "hush", "X-Team": "blue"},
    )
    own = Own("hush", key="sk-hush", github_token="hush", db="postgresql://me:hush@host/db")
    store = stores.Store("postgresql://me:hush@127.0.0.1:1/db")
    code = str(Runner(p.PatternChain([own, Own("", key="name")]), model=model, store=store))
    assert "hush" not in code and "blue" not in code and "key='name'" in code
    assert "'X-Team': '***'" in code


class Fetch(BasePattern):
    def __init__(self, source, api_key, headers, options):
        self.source, self.api_key, self.headers, self.options = source, api_key, headers, options

    def run(self, task, **kwargs):
        return PatternResult(task)


@pytest.mark.parametrize("headers", [{"x-key": "hush"}, [("x-key", "hush")]])
def test_no_query_or_header_value_is_shown_and_the_settings_keep_them(headers):
    fetch = Fetch("https://host/?appid=hush", "hush", headers, {"headers": headers})
    model = models.OpenAIChat("m", base_url="https://host/v1?code=hush", headers=dict(headers))
    tree = p.PatternChain([fetch, p.Agent("See https://shop/?q=shoes", model=model)])
    found = p.settings(tree)
    for text in (str(tree), str(found), pprint.pformat(found)):
        assert "hush" not in text and "?q=shoes" in text
    assert "hush" not in f"{model} {model!r} {tree._repr_html_()}"
    assert found["patterns.0.headers"] == headers


def test_repr_stays_short():
    assert repr(p.Loop(p.Agent(model=ScriptedModel([])), name="again")) == "<Loop 'again'>"
