"""Agno's agent and workflow, with their telemetry off."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.workflow import Step, StepOutput, Workflow

from ..server import KEY, MODEL, add


def chain(steps):
    def step(number, function):
        def execute(given):
            return StepOutput(content=function(given.previous_step_content or given.input))

        return Step(name=str(number), executor=execute)

    flow = Workflow(steps=[step(*each) for each in enumerate(steps)], telemetry=False)
    return lambda task: flow.run(task).content


def tool_loop(url, turns):
    agent = Agent(model=OpenAIChat(MODEL, base_url=url, api_key=KEY), tools=[add], telemetry=False)
    return lambda task: agent.run(task).content
