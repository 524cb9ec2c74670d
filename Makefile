# Each target sets up what it needs in a virtual environment.
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
MINIMUM_VENV ?= .venv-minimum
# A version for uv to find or fetch, or the path of an interpreter.
MINIMUM_PYTHON ?= 3.14
# Installed without their dependencies: torchattacks pins an old requests, and adv-lib needs visdom.
PEERS := torchattacks adv-lib pyautoattack

.PHONY: demo test test-minimum lint docs benchmark gpu-kit

demo: $(VENV)/has-demo
	$(BIN)/advnoise demo

test: $(VENV)/has-test $(VENV)/has-peers
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-minimum: $(MINIMUM_VENV)/has-minimum
	$(MINIMUM_VENV)/bin/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

benchmark: $(VENV)/has-benchmarks $(VENV)/has-peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

# What `python -m benchmarks.gpu` needs beyond torch, torchvision, timm and pytest, as plain folders.
gpu-kit: | $(BIN)/python
	$(BIN)/pip install -q --upgrade --no-deps --target .gpu-kit \
		lazy-loader tabulate torchattacks hypothesis==6.100.0 attrs sortedcontainers

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-peers: | $(BIN)/python
	$(BIN)/pip install -q --no-deps $(PEERS)
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/pip install -q uv

# Made anew, because uv would keep a version that lies above a lowered bound.
$(MINIMUM_VENV)/has-minimum: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv -q --clear --python $(MINIMUM_PYTHON) $(MINIMUM_VENV)
	$(BIN)/uv pip install -q --python $(MINIMUM_VENV) --resolution lowest-direct -e ".[test]"
	$(BIN)/uv pip install -q --python $(MINIMUM_VENV) --no-deps $(PEERS)
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
