"""LangChain's runnables. Its agent is a LangGraph graph, and is measured there."""

from langchain_core.runnables import RunnableLambda, RunnableSequence


def chain(steps):
    return RunnableSequence(*map(RunnableLambda, steps)).invoke
