# Each target sets up what it needs in a virtual environment.
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

.PHONY: demo test lint docs benchmark

demo: $(VENV)/has-demo
	$(BIN)/advnoise demo

test: $(VENV)/has-test $(VENV)/has-peers
	$(BIN)/pytest -q

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

benchmark: $(VENV)/has-benchmarks $(VENV)/has-peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Without their dependencies, because torchattacks pins an old requests and adv-lib needs visdom.
$(VENV)/has-peers: | $(BIN)/python
	$(BIN)/pip install -q --no-deps torchattacks adv-lib pyautoattack
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
