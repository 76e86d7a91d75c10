PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
# Two processes keep the tests short on any machine.
PYTEST := BAYESNN_OFFLINE=1 $(BIN)/python -m pytest -q -n 2

.PHONY: run test test-slow lint bench gpu-check

run: .venv/.has-base
	$(BIN)/bayesnn train
	$(BIN)/bayesnn evaluate

test: .venv/.has-test
	$(PYTEST) -m "not slow"

test-slow: .venv/.has-test
	$(PYTEST) -m slow

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.has-bench
	$(BIN)/python benchmarks/training_step.py --device $(DEVICE)
	$(BIN)/python benchmarks/prediction.py --device $(DEVICE)

# It installs nothing, because a machine with a GPU may have no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: setup.cfg setup.py $(wildcard bayesnn/kernels/native/*.[ch]) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
