"""smolagents' agent for JSON tool calls, with its console output off."""

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

from ..server import KEY, MODEL, add


def tool_loop(url, turns):
    model = OpenAIModel(MODEL, api_base=url, api_key=KEY)
    agent = ToolCallingAgent([tool(add)], model, max_steps=turns + 1, verbosity_level=LogLevel.OFF)
    return lambda task: str(agent.run(task))
