"""The OpenAI Agents SDK on Chat Completions, without the tracing that it would upload."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from ..server import KEY, MODEL, async_add


def _agent(url, **settings):
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key=KEY))
    return Agent(name="agent", model=model, **settings)


def tool_loop(url, turns):
    agent = _agent(url, tools=[function_tool(async_add)])
    return lambda task: Runner.run_sync(agent, task, max_turns=turns + 1).final_output


def astream(url):
    agent = _agent(url)

    async def run(task):
        events = Runner.run_streamed(agent, task).stream_events()
        raw = (event.data async for event in events if event.type == "raw_response_event")
        return "".join([e.delta async for e in raw if e.type == "response.output_text.delta"])

    return run


def typed(url, cls):
    agent = _agent(url, output_type=cls)
    return lambda task: Runner.run_sync(agent, task).final_output
