"""The kinds of node that have children. Each steers so that timing cannot change its answer."""

import attrs

from brain import patterns as p
from brain.patterns import Budget, current_run
from tests.simulation import oracle
from tests.simulation.leaves import (
    PLENTY,
    STEERING,
    FixedTask,
    calls_a_tool,
    count_turn,
    model_for,
    writes_code,
)
from tests.simulation.ledger import words
from tests.simulation.trees import Site, kind

TRIES = {"repeat_tools": 0.2}


def tidy(task):
    return words(task)


# Tries


def grow_retry(g):
    return g.node("retry", g.maybe_saga(g.chain(g.any(), g.node("flaky"))))


@kind(oracle.tried_in_order, 5, grow=grow_retry, **TRIES)
def retry(site):
    return p.Retry(site.child(), attempts=2, backoff=0, **site.flags("repeat_tools"))


def rivals(name, without=(), failing=0.5):
    """Grows tries that have some work in common, and some of their own. Losers may fail."""

    def grow(g):
        node, shared = g.node(name), g.any(without)
        node = attrs.evolve(node, children=(None,) * g.rng.choice([2, 2, 3]))
        tries = []
        for index in range(len(node.children)):
            own = attrs.evolve(g, levels=g.levels - 1).any(without)
            work = g.rng.choice([[shared], [own], [shared, own], [own, shared]])
            if name != "fallback" and g.chance(0.2 if index else 0.5):  # else it would lead
                work.insert(0, g.node("delay"))
            if index != oracle.winner_of(node) and g.chance(failing):
                work.append(g.node("failure"))
            tries.append(g.maybe_saga(g.node("chain", *work), 0.25))
            if name == "vote" and index == oracle.winner_of(node):
                tries[-1] = g.node("favourite", tries[-1])
        return attrs.evolve(node, children=tuple(tries))

    return grow


def is_winner(site):
    name = site.node.children[oracle.winner_of(site.node)].name
    return lambda result: result.trace.name == name


@kind(oracle.tried_in_order, 5, grow=rivals("fallback"), last_wins=1, **TRIES)
def fallback(site):
    return p.Fallback(site.children(), is_winner(site), **site.flags("repeat_tools"))


# A rejection ends a race, so there its timing would decide the answer.
@kind(oracle.raced, 5, grow=rivals("race", ["rejected_tool"], 0.3), last_wins=0.6, **TRIES)
def race(site):
    won, count = oracle.winner_of(site.node), len(site.node.children)
    children = [site.child(n, f"_{n}" if n == won else f"{Site.LOSER}{n}") for n in range(count)]
    return p.Race(children, is_winner(site), **site.flags("repeat_tools"))


@kind(oracle.voted, 3, grow=rivals("vote", failing=0.2), last_wins=0.5, **TRIES)
def vote(site):
    def score(answer):
        return answer.endswith(f" {site.node.children[oracle.winner_of(site.node)].name}")

    return p.Vote(site.children(), score=score, **site.flags("repeat_tools"))


@kind(oracle.in_order, 0)
def favourite(site):
    return p.PatternChain([site.child(), lambda task: f"{task} {site.name}"])


@kind(oracle.voted, 0, **TRIES)
def vote_of_one(site):
    """The first two agree, so there is no third."""
    return p.Vote(site.child(), key=lambda answer: "agreed", **site.flags("repeat_tools"))


def revisable(name):
    return lambda g: g.node(name, g.maybe_saga(g.any(), 0.15))


@kind(oracle.revised, 2, grow=revisable("critique"), best_effort=0.3, **TRIES)
def critique(site):
    def critic(case):
        is_good = not site.has("best_effort") and count_turn(site.key) % 2 == 0
        return "APPROVED" if is_good else "Try harder."

    flags = site.flags("repeat_tools", "best_effort")
    return p.Critique(site.child(), critic, max_rounds=2, **flags)


@kind(oracle.revised, 2, grow=revisable("reflexion"), **TRIES)
def reflexion(site):
    def evaluator(answer):
        return count_turn(site.key) % 2 == 0, "Try harder."

    flags = site.flags("repeat_tools")
    return p.ReflexionAgent(site.child(), evaluator=evaluator, max_iterations=2, **flags)


@kind(oracle.revised, 2, grow=revisable("revise"), **TRIES)
def revise(site):
    flags = site.flags("repeat_tools")
    return p.HITL(site.child(), max_revisions=1, reviewer=site.trial.reviewer, **flags)


def grow_fixed_task(g):
    """Tries whose own task is the argument of an effect."""
    step = g.node(g.rng.choice(["tool_step", "tool_step", "keyed_function"]))
    name = g.rng.choice(["vote_of_one", "retry", "critique", "reflexion", "revise"])
    if name == "vote_of_one":
        return g.node("fixed_task", g.node(name, step))
    rest = g.node("flaky") if name == "retry" else g.any()
    return g.node("fixed_task", g.node(name, g.chain(step, rest), repeat_tools=0))


@kind(oracle.in_order, 2, grow=grow_fixed_task)
def fixed_task(site):
    return FixedTask(site.child())


# Undoing, and budgets


def grow_saga(g):
    child = g.any()
    return g.node("saga", g.chain(child, g.node("failure")) if g.chance(0.1) else child)


@kind(oracle.undoes, 5, grow=grow_saga)
def saga(site):
    return p.Saga(site.child())


def grow_inner_budget(g):
    work = g.chain(g.any(without=["inner_budget"]), g.node("overspending"))
    spent = g.maybe_saga(g.node("inner_budget", g.maybe_saga(work, 0.6)))
    return g.node("fallback", spent, attrs.evolve(g, levels=0).any()) if g.chance(0.8) else spent


@kind(oracle.in_order, 2, grow=grow_inner_budget)
def inner_budget(site):
    return p.Runner(site.child(), budget=Budget(tokens=PLENTY))


@kind(oracle.in_order, 5, children=1, hooks=0.5, cache=0.4, roomy_budget=0.3, key=0.5)
def runner(site):
    def around_model(request, proceed):
        *earlier, last = (m for m in request.messages if m.text != STEERING)
        if last.role != "assistant":  # a draft that steering has overtaken, which the model repeats
            last = attrs.evolve(last, text=f"{last.text} {site.name}=model")
        steering = [m for m in request.messages if m.text == STEERING]
        return proceed(attrs.evolve(request, messages=[*earlier, last, *steering]))

    def around_tool(call, proceed):
        return f"{proceed(call)} {site.name}=tool"

    trial, settings = site.trial, {}
    if site.has("hooks"):
        settings.update(around_model=around_model, around_tool=around_tool)
    if site.has("cache"):
        settings["cache"] = trial.cache
    if site.has("roomy_budget"):
        key = trial.owner if site.has("key") and trial.store else None
        settings["budget"] = Budget(model_calls=9999, usd=999, key=key)
    return p.Runner(site.child(), **settings)


# Patterns that run their children in order


@kind(oracle.in_order, 5, children=2)
def chain(site):
    return p.PatternChain([site.child(n) for n in range(len(site.node.children))])


@kind(oracle.two_rounds, 2, children=1)
def loop(site):
    return p.Loop(site.child(), max_iterations=2)


class Counted(p.BasePattern):
    """A user's pattern that changes the state before and after its child."""

    def __init__(self, child, key):
        self.child, self.key = p.Child(child), key

    def run(self, task, **kwargs):
        steps = p.StepLog(None, **kwargs)
        count_turn(self.key)
        result = steps.run(self.child, task)
        count_turn(self.key)
        return steps.pass_on(result)


@kind(oracle.in_order, 2, children=1)
def state_in_a_body(site):
    return Counted(site.child(), site.key)


class Searching(Counted):
    """Also reports another library's searches, which are free, so the ledger's sums hold."""

    def run(self, task, **kwargs):
        current_run().spend(p.Usage(web_searches=1))
        result = super().run(task, **kwargs)
        current_run().spend(p.Usage(web_searches=1))
        return result


@kind(oracle.in_order, 1.5, children=1)
def spends_in_a_body(site):
    return Searching(site.child(), site.key)


class InChat(p.BasePattern):
    """Names the conversation of its `Chat`, unless that is part of one already."""

    def __init__(self, chat, id):
        self.chat, self.id = chat, id

    def run(self, task, **kwargs):
        steps, id = p.StepLog(None, **kwargs), None if current_run().in_chat else self.id
        return steps.pass_on(steps.run(self.chat, task, conversation=id))


@kind(oracle.two_rounds, 1.5, children=1)
def chat(site):
    return p.Loop(InChat(p.Chat(site.child()), site.trial.owner + site.key), max_iterations=2)


@kind(oracle.in_order, 0.5, children=1)
def router(site):
    return p.PatternRouter({"only": site.child()}, lambda task: "only")


@kind(oracle.in_order, 0.5, children=1)
def guard(site):
    return p.Guard(site.child(), before=bool, after=bool)


@kind(oracle.in_order, 0.7, children=1)
def swarm(site):
    name = site.node.children[0].name
    return p.Swarm({"first": lambda task: f"HANDOFF: {name}", name: site.child()})


@kind(oracle.in_order, 0.7, children=2)
def blackboard(site):
    return p.Blackboard(site.children(), max_rounds=1, best_effort=True)


@kind(oracle.in_order, 0.7, children=1)
def plan_execute(site):
    planner = p.Agent(model=model_for(site, lambda messages: "1. Do it"))
    return p.PlanExecute(planner=planner, executor=site.child(), synthesizer=tidy)


@kind(oracle.in_order, 0.5, children=1)
def tree_of_thoughts(site):
    proposer = p.PatternChain([site.child(), tidy])
    return p.TreeOfThoughts(proposer, lambda task, thoughts: 1, depth=1, beam=1)


# Agents whose tool is a pattern


@kind(oracle.survives_failure, 1, children=1)
def agent_with_a_pattern(site):
    script = calls_a_tool("work", lambda task: {"task": task})
    return p.ReActAgent({"work": p.PatternChain([site.child()])}, model=model_for(site, script))


@kind(oracle.survives_failure, 1, children=1)
def supervisor(site):
    script = calls_a_tool(site.node.children[0].name, lambda task: {"task": task})
    return p.Supervisor([site.child()], model=model_for(site, script))


@kind(oracle.survives_failure, 0.15, children=1)
def code_agent_with_a_pattern(site):
    script = writes_code("work", lambda task: {"task": task})
    return p.CodeAgent({"work": p.PatternChain([site.child()])}, model=model_for(site, script))


# Patterns that run their children side by side


@kind(oracle.side_by_side, 4, children=2)
def parallel(site):
    return p.Parallel(site.children(), tidy)


@kind(oracle.side_by_side, 0.7, children=2)
def debate(site):
    return p.Debate(site.children(), tidy, rounds=1)


@kind(oracle.side_by_side, 1, children=2)
def workflow(site):
    flow = p.Workflow()
    for name, child in zip("ab", site.children(), strict=True):
        flow.add_node(name, p.PatternChain([child]))
    flow.add_node("join", lambda state: {"output": words(state["a"], state["b"])})
    return flow.add_edge("a", "join").add_edge("b", "join").set_entry("a", "b")


@kind(oracle.two_parts, 2, children=1)
def map_of_two(site):
    lanes = p.PatternRouter({n: site.child(0, f"_{n}") for n in "ab"}, lambda part: part[0])
    return p.Map(lanes, lambda task: [f"{n} {words(task)}" for n in "ab"])
