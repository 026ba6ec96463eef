"""Pydantic AI. Its instrumentation is off unless asked for."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..server import KEY, MODEL, async_add


def tool_loop(url, turns):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, tools=[async_add])
    return lambda task: agent.run_sync(task).output
