PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench clean

demo: $(VENV)/examples.installed
	$(BIN)/python examples/mnist.py

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

test-all: $(VENV)/bench.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m ""

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) build dist out *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
