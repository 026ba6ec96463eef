"""A pattern as a web service: an OpenAI model for clients, and a page for reviewers."""

from brain._values.checks import import_extra

import_extra("starlette", "serve")

from brain.serving._app import app  # noqa: E402

__all__ = ["app"]
