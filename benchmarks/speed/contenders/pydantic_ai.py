"""Pydantic AI. Its instrumentation is off unless asked for."""

from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..server import KEY, MODEL, async_add


def _agent(url, **settings):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    return Agent(model, **settings)


def tool_loop(url, turns):
    agent = _agent(url, tools=[async_add])
    return lambda task: agent.run_sync(task).output


def astream(url):
    agent = _agent(url)

    async def run(task):
        async with agent.run_stream(task) as result:
            return "".join(
                [text async for text in result.stream_text(delta=True, debounce_by=None)]
            )

    return run


def typed(url, cls):
    agent = _agent(url, output_type=NativeOutput(cls))
    return lambda task: agent.run_sync(task).output
