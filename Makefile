# Each target does its own set-up. It needs Python 3.11 or later, make and git.
PYTHON ?= $(shell command -v python3.11 >/dev/null && python3.11 -V >/dev/null 2>&1 && echo python3.11 || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := PATH="$$PATH:$(abspath $(VENV))/servers/bin" $(BIN)/pytest
# One more than the cores, since many tests only wait.
WORKERS ?= $(shell $(PYTHON) -c "import os; print(min(4, os.cpu_count() + 1))")
QUESTION ?= To what depth can patterns take other patterns as children?

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint docs bench servers

demo: $(VENV)/.local
	@echo 'Asking the manual: $(subst ','\'',$(QUESTION))'
	@$(BIN)/brain ask '$(subst ','\'',$(QUESTION))' $(addprefix --docs ,$(wildcard docs/*.md docs/*/*.md))

# The embedded model takes every core, so its tests have the machine to themselves.
test: $(VENV)/.dev servers
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) -m "not local" --numprocesses $(WORKERS) --dist worksteal
	$(PYTEST) -m local
endif

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict brain
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks.speed $(ARGS)

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --compile --editable ".[code,local,mcp,otel,serve,xlsx]" -r benchmarks/requirements.txt
	@touch $@

servers: | $(BIN)/python
	@sh .ci/servers "$(abspath $(VENV))/servers"
	@sh .ci/fonts "$(abspath $(VENV))/fonts"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
