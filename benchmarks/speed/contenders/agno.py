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


def _agent(url, **settings):
    return Agent(model=OpenAIChat(MODEL, base_url=url, api_key=KEY), telemetry=False, **settings)


def tool_loop(url, turns):
    agent = _agent(url, tools=[add])
    return lambda task: agent.run(task).content


def stream(url):
    agent = _agent(url)
    return lambda task: "".join(event.content or "" for event in agent.run(task, stream=True))


def astream(url):
    agent = _agent(url)

    async def run(task):
        return "".join([event.content or "" async for event in agent.arun(task, stream=True)])

    return run


def typed(url, cls):
    agent = _agent(url, output_schema=cls)
    return lambda task: agent.run(task).content
