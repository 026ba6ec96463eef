"""A run's id holds its pattern's fingerprint, so these compare the ids that a batch gives."""

import os
import re
import subprocess
import sys

import pytest

from brain.evals import run_batch
from brain.patterns import BasePattern, Budget, PatternResult

NAMES = """
import dataclasses, functools, itertools, re, threading, typing
import attrs
from brain.models import *
from brain.patterns import *
from brain.testing import ScriptedModel

def index(*texts):
    found = Index()
    for text in texts:
        found.add(text)
    return found
"""

# Each is a notebook cell, with <one thing|another> that decides its answers.
CHANGES = {
    "class": "p = <Retry|Guard>(Agent())",
    "setting": "p = Vote(Agent(), n=<3|5>)",
    "order": "p = PatternChain([<str.upper, str.strip|str.strip, str.upper>])",
    "instructions": "p = Parallel([Loop(Agent('<a|b>'))])",
    "prompt": "p = RAGAgent(index('x'), prompt='<a|b> {passages} {task}')",
    "model name": "p = Agent(model='openai:<gpt-5|gpt-5-mini>')",
    "temperature": "p = Agent(model=OpenAIChat('m', temperature=<0|1>))",
    "server": "p = Agent(model=OpenAIChat('m', base_url='http://127.0.0.1:<1|2>/v1'))",
    "seed": "p = Agent(model=Local(seed=<1|2>))",
    "script": "p = Agent(model=ScriptedModel(['<a|b>']))",
    "own budget": "p = Runner(Agent(), budget=Budget(model_calls=<1|2>))",
    "index content": "p = RAGAgent(index('<tower|bridge>'))",
    "index in a tool": "p = ReActAgent([index('<tower|bridge>').as_tool()])",
    "lambda": "p = lambda t: t.<upper|lower>()",
    "constant": "p = lambda t: t * <2|3>",
    "default": "p = lambda t, n=<2|3>: t * n",
    "partial": "p = functools.partial(lambda t, n: t * n, n=<2|3>)",
    "closure": "p = (lambda end: lambda t: t + end)('<a|b>')",
    "global": "END = {'x': ['<a|b>']}\np = lambda t: t + END['x'][0]",
    "regex": "R = re.compile('<a|b>')\np = lambda t: R.sub('', t)",
    "helper": "def g(t): return t * <2|3>\np = lambda t: ''.join(g(c) for c in t)",
    "cached helper": "@functools.cache\ndef g(t): return t * <2|3>\np = lambda t: g(t)",
    "tool body": "@tool\ndef f(t: str): return t * <2|3>\np = ReActAgent([f])",
    "tool description": "def f(t: str):\n '<a|b>'\np = ReActAgent([f])",
    "route": "p = PatternRouter({'x': Agent()}, classify({'x': '<a|b>'}))",
    "output": "@dataclasses.dataclass\nclass O:\n n: list[<int|str>]\np = Agent(output=O)",
    "literal": "p = Agent(output=typing.Literal['<a|b>', 'c'])",
    "workflow": "p = Workflow()\np.add_node('n', lambda state: {'answer': '<a|b>'})",
    "method": "class P(BasePattern):\n def run(self, t): return self.g()\n"
    " def g(self): return PatternResult('<a|b>')\np = P()",
    "class attribute": "class P(Agent):\n END = '<a|b>'\np = P()",
    "slot": "@attrs.frozen\nclass P(BasePattern):\n _n: int\n def run(self, t): ...\np = P(<1|2>)",
    "set by a builder": "class P(BasePattern):\n def run(self, t): ...\n"
    " def add(self, s): self.steps.append(s)\np = P()\np.steps = []\np.add('<a|b>')",
    "name set on another object": "class P(BasePattern):\n def run(self, t):\n  a = Agent()\n"
    "  a.style = self.style\np = P()\np.style = '<a|b>'",
    "own model": "class M:\n def complete(self, r): return Reply('<a|b>')\np = Agent(model=M())",
    "table": "import pandas\nD = pandas.DataFrame({'a': [<1|2>]})\np = lambda t: str(D.a[0])",
    "key in a global": "API_KEY = '<a|b>'\np = lambda t: t + API_KEY[:0]",
    "key in a closure": "p = (lambda access_token: lambda t: access_token)('<a|b>')",
    "key in a partial": "p = functools.partial(lambda t, api_key: t, api_key='<a|b>')",
    "key in a dict": "H = {'Authorization': '<a|b>'}\np = lambda t: str(H)",
    "key of a client that is no model": "class Shop:\n def complete(self, order): ...\n"
    "s = Shop()\ns.api_key = '<a|b>'\np = ReActAgent([s.complete])",
    "key that a model has too": "API_KEY = '<a|b>'\ndef f(t): return API_KEY\n"
    "p = Loop(f, model=ScriptedModel(f))",
    "SecretStr": "import pydantic\nK = pydantic.SecretStr('<a|b>')\np = lambda t: str(K)",
    "key of a session": "import requests\nS = requests.Session()\n"
    "S.headers['X-Api-Key'] = '<a|b>'\np = lambda t: str(S)",
    "key of a client": "import httpx2\nC = httpx2.Client(headers={'Authorization': '<a|b>'})\n"
    "p = lambda t: str(C)",
    "login of a client": "import httpx2\nC = httpx2.Client(auth=('me', '<a|b>'))\n"
    "p = lambda t: str(C)",
    "query of a client": "import httpx2\nC = httpx2.Client(params={'key': '<a|b>'})\n"
    "p = lambda t: str(C)",
    "key of an MCP server": "from brain.tools import MCP\n"
    "S = MCP(['server'], env={'TOKEN': '<a|b>'})\np = lambda t: str(S)",
}
NO_CHANGES = {
    "comments": "<|# why\n\n>p = lambda t: t",
    "key": "p = Agent(model=OpenAIChat('m', api_key='<a|b>', headers={'X-Token': '<a|b>'}))",
    "key of own model": "class M:\n def complete(self, r): ...\nm = M()\nm.api_key = '<a|b>'\n"
    "p = Agent(model=[m])",
    "key of own model in a global": "API_KEY = '<a|b>'\nclass M:\n"
    " def complete(self, request): return Reply(API_KEY)\nm = M()\n"
    "p = lambda t: Agent(model=m).run(t)",
    "key of own embedder": "class E:\n def __call__(self, texts): ...\ne = E()\n"
    "e.api_key = '<a|b>'\np = RAGAgent(Index(embedder=e))",
    "model's key beside another": "API_KEY = 'x'\nclass M:\n def complete(self, r): ...\nm = M()\n"
    "m.api_key = '<a|b>'\np = Loop(lambda t: API_KEY, model=m)",
    "patience": "p = Agent(model=OpenAIChat('m', timeout=<5|9>, max_retries=<1|2>))",
    "threads": "p = Agent(model=Local(threads=<1|2>))",
    "listener": "p = Runner(Agent(), on_event=<print|repr>)",
    "order of documents": "p = RAGAgent(index(<'a', 'b'|'b', 'a'>))",
}
LOGS = {
    "list": "log = []\np = lambda t: log.append(t) or t",
    "read elsewhere": "L = []\np = Loop([lambda t: str(len(L)), lambda t: str(L.append(t))])",
    "dict": "n = {'calls': 0}\ndef p(t):\n n['calls'] += 1\n return t",
    "cache": "seen = {}\ndef p(t):\n seen[t.strip()] = 1\n return t",
    "global": "n = 0\ndef p(t):\n global n\n n += 1\n return t",
    "nonlocal": "def f(n=0):\n def g(t):\n  nonlocal n\n  n += 1\n  return t\n return g\np = f()",
    "counter": "n, lock = itertools.count(), threading.Lock()\np = lambda t: str(next(n))",
    "attributes": "class P(BasePattern):\n calls = 0\n def __init__(self): self.log = []\n"
    " def note(self, t): self.calls += 1; self.log.append(t)\n"
    " def run(self, t): return self.note(t) or PatternResult(t)\np = P()",
    "object": "class S: calls = 0\ns = S()\ndef p(t):\n s.calls += 1; S.last = t\n return t",
    "scripted model": "p = Agent(model=ScriptedModel(['a']))",
    "workflow": "p = Workflow()\np.add_node('n', lambda state: {'answer': 'a'})",
}


def built(cell, side=0):
    space = {"__name__": "cell"}
    exec(NAMES + re.sub(r"<([^<>|]*)\|([^<>|]*)>", lambda found: found[side + 1], cell), space)
    return space["p"]


@pytest.fixture
def run_id(tmp_path):
    def of(pattern, total=Budget(seconds=0)):  # noqa: B008
        return run_batch(pattern, ["a"], store=tmp_path / "runs.db", total=total)[0].run_id

    return of


@pytest.mark.parametrize("name", CHANGES)
def test_stored_results_are_not_reused_after_a_change_of(name, run_id):
    first, again, other = (run_id(built(CHANGES[name], side)) for side in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("name", NO_CHANGES)
def test_stored_results_are_reused_after_a_change_of(name, run_id):
    assert run_id(built(NO_CHANGES[name], 0)) == run_id(built(NO_CHANGES[name], 1))


@pytest.mark.parametrize("name", LOGS)
def test_what_a_run_itself_changes_is_no_setting(name, run_id):
    pattern = built(LOGS[name])
    assert run_id(pattern, None) == run_id(pattern, None)


def test_each_account_gets_its_own_answers_and_no_key_is_stored(tmp_path):
    class Balance(BasePattern):
        def __init__(self, api_key):
            self.api_key = api_key

        def run(self, task, **kwargs):
            return PatternResult(self.api_key[-3:])

    keys = ["hunter2-ada", "hunter2-bob", "hunter2-ada"]
    results = [run_batch(Balance(key), ["Whose?"], store=tmp_path / "runs.db")[0] for key in keys]
    assert [result.answer for result in results] == ["ada", "bob", "ada"]
    assert results[0].run_id == results[2].run_id
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_class_chooses_what_counts_by_its_getstate(run_id):
    cell = "class P(Agent):\n def __getstate__(self): return {}\np = P()\np.made = <1|2>"
    assert run_id(built(cell, 0)) == run_id(built(cell, 1))


def test_a_new_process_finds_the_same_ids(run_id, tmp_path):
    cells = [cell for name, cell in CHANGES.items() if name != "table"]
    cells.append("S = {'a', 'b', 'c', 'd'}\np = lambda t: str(t in {'w', 'x', 'y', 'z'} or S)")
    script = (
        "from tests.evals.test_fingerprint import *\n"
        f"for cell in {cells!r}:\n"
        f" print(run_batch(built(cell), ['a'], store={str(tmp_path / 'runs.db')!r},"
        " total=Budget(seconds=0))[0].run_id)"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment)
    assert said.decode().split() == [run_id(built(cell)) for cell in cells]
