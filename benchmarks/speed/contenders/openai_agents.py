"""The OpenAI Agents SDK on Chat Completions, without the tracing that it would upload."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from ..server import KEY, MODEL, async_add


def tool_loop(url, turns):
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key=KEY))
    agent = Agent(name="counter", model=model, tools=[function_tool(async_add)])
    return lambda task: Runner.run_sync(agent, task, max_turns=turns + 1).final_output
