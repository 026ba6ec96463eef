"""Servers and a clean environment for the tests of models."""

import contextlib

import pytest

from brain.models import Anthropic, OpenAIChat, OpenAIResponses, _failures
from brain.models._providers import PROVIDERS
from tests.stub_server import StubServer


@pytest.fixture(autouse=True)
def no_real_accounts(monkeypatch):
    for row in PROVIDERS.values():
        monkeypatch.delenv(row.key_variable, raising=False)
        monkeypatch.delenv(row.url_variable, raising=False)


@pytest.fixture
def quick_backoff(monkeypatch):
    monkeypatch.setattr(_failures, "FIRST_BACKOFF", 0.002)


@pytest.fixture
def serve():
    """Starts a stub server that lasts until the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda script=None, **options: stack.enter_context(StubServer(script, **options))


@pytest.fixture(params=[OpenAIChat, OpenAIResponses, Anthropic], ids=lambda cls: cls.__name__)
def Format(request):
    return request.param
