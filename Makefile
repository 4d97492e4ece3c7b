# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS ?= constraints.txt

export TORCH_EXTENSIONS_DIR := $(CURDIR)/.cache/torch_extensions
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint test-integration test-latest bench bytecode

demo: $(VENV)/demo.installed
	$(BIN)/paceline launch -n 2 examples/digits.py --device cpu

test: lint bytecode
	$(BIN)/pytest -q --ignore tests/integration --ignore tests/latest

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Open MPI's mpirun, and downloads a few small models.
test-integration: $(VENV)/dev.installed bytecode
	$(BIN)/pytest -q tests/integration

# The whole suite on the newest torch, with torchvision. It takes about 7 GB.
test-latest:
	$(MAKE) VENV=.venv-latest PINS=constraints-latest.txt .venv-latest/latest.installed
	PATH="$(abspath .venv-latest/bin):$$PATH" .venv-latest/bin/pytest -q

bench: $(VENV)/dev.installed
	$(BIN)/python benchmarks/run.py

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the package again.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q src

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch first: DeepSpeed's build looks for it.
$(VENV)/%.installed: requirements-%.txt pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/pip install -q -c $(PINS) torch
	$(BIN)/pip install -q -c $(PINS) -r $<
	touch $@
