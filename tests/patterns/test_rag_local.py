import pytest

from brain.errors import ContextOverflowError
from brain.models import Local
from brain.patterns import Index, PatternChain, RAGAgent, ReflexionAgent

pytestmark = pytest.mark.local

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
FACT = "The Varn bridge was opened in 1974."
QUESTION = "When was the Varn bridge opened?"
TOO_LONG = "Barges pass under it. " * 3000


@pytest.fixture
def model():
    return Local(NAME, seed=1)


def test_rag_then_reflexion_answers_from_the_documents(model):
    index = Index()
    index.add(FACT, id="bridge")
    index.add("The ferry runs twice a day.", id="ferry")
    result = PatternChain([RAGAgent(index), ReflexionAgent()], model=model).run(QUESTION)
    assert result.ok and "1974" in result.answer
    assert [source["id"] for source in result.metadata["sources"]] == ["bridge"]
    assert result.children[-1].metadata["cited"] == [1]
    assert result.children[-1].metadata["score"] is not None


def test_passages_that_overflow_the_context_are_left_out(model):
    result = RAGAgent(lambda query: [FACT, TOO_LONG], model=model).run(QUESTION)
    assert "1974" in result.answer
    assert [source["text"] for source in result.metadata["sources"]] == [FACT]


def test_one_passage_that_overflows_the_context_is_a_clear_error(model):
    result = RAGAgent(lambda query: [TOO_LONG], model=model).run(QUESTION)
    assert isinstance(result.exception, ContextOverflowError)
    assert not result.ok and "too long" in result.error
