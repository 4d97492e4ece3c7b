# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS ?= constraints.txt
# These need no more than the quick tests do, but run with the integration tests.
SLOW := parallel/test_axes.py engine/test_drawn_scripts.py metrics/test_torchmetrics.py checkpoint/test_kills.py
PLAIN := $(addprefix --ignore tests/,integration latest simulated accelerator)
QUICK := $(PLAIN) $(addprefix --ignore tests/,$(SLOW))
SIMULATED := $(addprefix tests/,simulated accelerator engine parallel model optim data checkpoint metrics compat integration/compat/test_big_models.py)
# Two files at a time, since many tests wait for a process to start or for a timeout.
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile
ON_SIMULATED := PYTHONPATH=$(CURDIR)/tests/simulated

export TORCH_EXTENSIONS_DIR := $(CURDIR)/.cache/torch_extensions
OWN_PATH := $(PATH)
SERVERS := $(CURDIR)/.cache/servers
export PATH := $(abspath $(BIN)):$(PATH):$(SERVERS)/bin

.PHONY: demo test lint test-integration test-simulated test-gpu rehearse-gpu test-latest test-oldest bench simulated-device bytecode

demo: $(VENV)/demo.installed
	$(BIN)/paceline launch -n 2 examples/digits.py --device cpu

test: lint bytecode
	$(PYTEST) $(QUICK)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Open MPI's mpirun and micromamba, and downloads a few small models.
test-integration: $(VENV)/dev.installed bytecode $(SERVERS)/installed
	$(PYTEST) $(addprefix tests/,integration $(SLOW))

# On the simulated accelerator in tests/simulated. Building it needs a C++ compiler.
test-simulated: $(VENV)/dev.installed bytecode simulated-device
	$(ON_SIMULATED) $(PYTEST) $(SIMULATED)

# It installs nothing, and runs on the torch that $(PYTHON) has.
test-gpu:
	PATH="$(OWN_PATH)" PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m tests.accelerator.report

rehearse-gpu: $(VENV)/dev.installed simulated-device
	$(ON_SIMULATED) $(BIN)/python -m tests.accelerator.report

# The quick and the slow tests, and the rehearsal, on the oldest torch. It takes about 5 GB.
test-oldest:
	$(MAKE) VENV=.venv-oldest PINS=constraints-oldest.txt .venv-oldest/oldest.installed
	$(MAKE) VENV=.venv-oldest bytecode simulated-device
	PATH="$(abspath .venv-oldest/bin):$$PATH" .venv-oldest/bin/pytest -q $(PLAIN)
	$(ON_SIMULATED) .venv-oldest/bin/python -m tests.accelerator.report

# The whole suite on the newest torch, with torchvision. It takes about 7 GB.
test-latest: $(SERVERS)/installed
	$(MAKE) VENV=.venv-latest PINS=constraints-latest.txt .venv-latest/latest.installed
	PATH="$(abspath .venv-latest/bin):$$PATH" .venv-latest/bin/pytest -q --ignore tests/simulated

bench: $(VENV)/dev.installed
	$(BIN)/python benchmarks/run.py

simulated-device:
	$(ON_SIMULATED) $(BIN)/python -m simdevice

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the package again.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q src

# The integration tests' S3 server and etcd.
$(SERVERS)/installed:
	rm -rf $(SERVERS)
	micromamba create -q -y -p $(SERVERS) -c conda-forge seaweedfs=4.18 etcd=3.4
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch first: DeepSpeed's build looks for it.
$(VENV)/%.installed: requirements-%.txt pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/pip install -q -c $(PINS) torch
	$(BIN)/pip install -q -c $(PINS) -r $<
	touch $@
