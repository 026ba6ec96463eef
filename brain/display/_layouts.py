"""How each built-in pattern is drawn, inside its frame."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from brain import patterns
from brain._runtime.effects import name_of
from brain.display._pen import Part, Pen
from brain.patterns import Child
from brain.patterns._workflow import END, Workflow
from brain.patterns._workflow.nodes import PatternNode


def _or_step(pen: Pen, child: Child | None, label: str) -> Part:
    return pen.node(label) if child is None else pen.child(child)


def _start(pen: Pen) -> Part:
    return pen.node("task", "terminal")


def _one_of(pen: Pen, entry: Part, parts: list[Part], label: str = "") -> Part:
    """Several ways out, each with its own label, made one."""
    answer = pen.node("answer", "terminal")
    for part in parts:
        pen.link(part, answer, label)
    return Part(entry.entry, answer.exits)


def _chain(pen: Pen, chain: patterns.PatternChain) -> Part:
    return pen.chain(*map(pen.child, chain.patterns))


def _router(pen: Pen, router: patterns.PatternRouter) -> Part:
    choice, parts = pen.node("route", "decision"), []
    routes = [
        (f"{label} (default)" if label is not None and label == router.default else str(label), to)
        for label, to in router.routes.items()
    ]
    if isinstance(router.default, patterns.BasePattern) or callable(router.default):
        routes.append(("default", router.default))
    for label, child in routes:
        parts.append(pen.child(child))
        pen.link(choice, parts[-1], label, dashed=True)
    return _one_of(pen, choice, parts)


def _parallel(pen: Pen, parallel: patterns.Parallel) -> Part:
    start, branches = _start(pen), list(map(pen.child, parallel.branches))
    return pen.fan(start, branches, _or_step(pen, parallel.synthesizer, "combine"))


def _loop(pen: Pen, loop: patterns.Loop) -> Part:
    body = pen.chain(*map(pen.child, loop.body))
    return _repeat(pen, body, "done?", "again", loop.max_iterations)


def _repeat(pen: Pen, body: Part, question: str, back: str, most: int) -> Part:
    choice = pen.node(question, "decision")
    pen.link(body, choice)
    pen.link(choice, body, f"{back} (max {most})", dashed=True)
    return Part(body.entry, choice.exits)


def _debate(pen: Pen, debate: patterns.Debate) -> Part:
    start, debaters = _start(pen), list(map(pen.child, debate.debaters))
    agreed = pen.node("agreed?", "decision")
    rounds = pen.fan(start, debaters, agreed)
    if debate.rounds > 1:
        pen.link(agreed, start, f"revise (max {debate.rounds})", dashed=True)
    return pen.chain(rounds, _or_step(pen, debate.judge, "majority"))


def _hitl(pen: Pen, hitl: patterns.HITL) -> Part:
    if hitl.pattern is None:
        return pen.node(hitl.question, "person").saying("approve")
    draft, person = pen.child(hitl.pattern), pen.node(hitl.question, "person")
    reviewed = pen.chain(draft, person)
    pen.link(person, draft, "revise", dashed=True)
    return reviewed.saying("approve")


def _runner(pen: Pen, runner: patterns.Runner) -> Part:
    return pen.child(runner.pattern)


def _react(pen: Pen, agent: patterns.ReActAgent) -> Part:
    return pen.hub(pen.node("model"), [("", pen.child(tool)) for tool in agent.tools.values()])


def _rag(pen: Pen, agent: patterns.RAGAgent) -> Part:
    retriever = pen.node(name_of(agent.retriever), "tool")
    return pen.chain(retriever.saying("passages"), pen.node("model"))


def _reflexion(pen: Pen, agent: patterns.ReflexionAgent) -> Part:
    attempt, score = pen.child(agent.pattern), pen.node(f"score ≥ {agent.threshold:g}?", "decision")
    scored, lesson = pen.chain(attempt, score), pen.node("reflect")
    pen.link(score, lesson, f"no (max {agent.max_iterations})", dashed=True)
    pen.link(lesson, attempt, "lessons")
    return scored


def _plan_execute(pen: Pen, plan: patterns.PlanExecute) -> Part:
    planner, executor = pen.child(plan.planner), pen.child(plan.executor)
    if plan.max_replans:
        pen.link(executor, planner, f"replan (max {plan.max_replans})", dashed=True)
    return pen.chain(planner.saying("each step"), executor, pen.child(plan.synthesizer))


def _critique(pen: Pen, critique: patterns.Critique) -> Part:
    draft, critics = pen.child(critique.generator), list(map(pen.child, critique.critics))
    verdict = pen.node("approved?", "decision")
    reviewed = pen.fan(draft, critics, verdict)
    pen.link(verdict, draft, f"revise (max {critique.max_rounds})", dashed=True)
    return reviewed


def _vote(pen: Pen, vote: patterns.Vote) -> Part:
    start = _start(pen).saying(f"{vote.n} times" if vote.n > len(vote.voters) else "")
    voters = list(map(pen.child, vote.voters))
    return pen.fan(start, voters, pen.node("best score" if vote.score else "majority"))


def _map(pen: Pen, each: patterns.Map) -> Part:
    split = pen.node("split").saying("each part")
    return pen.chain(split, pen.child(each.pattern), _or_step(pen, each.reduce, "combine"))


def _fallback(pen: Pen, fallback: patterns.Fallback) -> Part:
    parts = list(map(pen.child, fallback.patterns))
    for failed, following in itertools.pairwise(parts):
        pen.link(failed.saying(""), following, "else", dashed=True)
    return _one_of(pen, parts[0], parts, "ok")


def _retry(pen: Pen, retry: patterns.Retry) -> Part:
    return _repeat(pen, pen.child(retry.pattern), "ok?", "retry", retry.attempts)


def _guard(pen: Pen, guard: patterns.Guard) -> Part:
    def checks(functions: list[Any]) -> list[Part]:
        return [pen.node(name_of(function), "decision") for function in functions]

    return pen.chain(*checks(guard.before), pen.child(guard.pattern), *checks(guard.after))


def _supervisor(pen: Pen, supervisor: patterns.Supervisor) -> Part:
    return pen.hub(pen.node("model"), [("", pen.child(worker)) for worker in supervisor.workers])


def _swarm(pen: Pen, swarm: patterns.Swarm) -> Part:
    """Through one junction, since an arrow for each pair of agents would be a thicket."""
    agents = {agent.name: pen.child(agent) for agent in swarm.agents}
    handoff = pen.node("hand off?", "decision")
    for agent in agents.values():
        pen.link(agent, handoff)
        pen.link(handoff, agent, dashed=True)
    first = agents[swarm.start]
    if swarm.dispatcher is not None:
        first = pen.hub(pen.child(swarm.dispatcher), [("", agent) for agent in agents.values()])
    return Part(first.entry, handoff.exits, "final")


def _blackboard(pen: Pen, blackboard: patterns.Blackboard) -> Part:
    board = pen.node("board")
    chooser = board
    if blackboard.controller is not None:
        chooser = pen.chain(board, pen.child(blackboard.controller))
    for expert in map(pen.child, blackboard.experts):
        pen.link(chooser, expert, dashed=blackboard.controller is not None)
        pen.link(expert, board)
    return chooser


def _tree(pen: Pen, tree: patterns.TreeOfThoughts) -> Part:
    def role(given: Any) -> Part:
        return pen.child(given) if isinstance(given, Child) else pen.node(name_of(given))

    level = pen.chain(
        role(tree.proposer).saying(f"{tree.breadth} thoughts"),
        role(tree.evaluator).saying(f"best {tree.beam}"),
    )
    return _repeat(pen, level, "solved?", "deeper", tree.depth)


def _workflow(pen: Pen, flow: Workflow[Any]) -> Part:
    graph, start = flow._graph(), pen.node("START", "terminal")
    parts = {
        name: pen.child((name, node.child)) if isinstance(node, PatternNode) else pen.node(name)
        for name, node in graph.nodes.items()
    }
    parts[END] = pen.node("END", "terminal")
    for name in graph.entries:
        pen.link(start, parts[name])
    for name in graph.nodes:
        follows, branches = dict.fromkeys(graph.follows[name]), graph.branches.get(name, {})
        for target in follows if follows or branches else [END]:
            pen.link(parts[name], parts[target])
        for target, labels in branches.items():
            pen.link(parts[name], parts[target], ", ".join(labels), dashed=True)
        for target in graph.reads[name]:
            if target not in follows and target not in branches:
                pen.link(parts[name], parts[target], "read by", dashed=True)
    return Part(start.entry, parts[END].exits)


LAYOUTS: dict[type, Callable[[Pen, Any], Part]] = {
    patterns.Blackboard: _blackboard,
    patterns.Critique: _critique,
    patterns.Debate: _debate,
    patterns.Fallback: _fallback,
    patterns.Guard: _guard,
    patterns.HITL: _hitl,
    patterns.Loop: _loop,
    patterns.Map: _map,
    patterns.Parallel: _parallel,
    patterns.PatternChain: _chain,
    patterns.PatternRouter: _router,
    patterns.PlanExecute: _plan_execute,
    patterns.RAGAgent: _rag,
    patterns.ReActAgent: _react,
    patterns.ReflexionAgent: _reflexion,
    patterns.Retry: _retry,
    patterns.Runner: _runner,
    patterns.Supervisor: _supervisor,
    patterns.Swarm: _swarm,
    patterns.TreeOfThoughts: _tree,
    patterns.Vote: _vote,
    Workflow: _workflow,
}
