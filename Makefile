PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# pip compiles no bytecode, since most of what it installs is never imported. Python then has to
# keep what it compiles, or each of the many processes that tests start would do it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench bench-onnx clean

demo: $(VENV)/examples.installed
	$(BIN)/python examples/mnist.py

test: $(VENV)/dev.installed
	$(PYTEST)

test-all: $(VENV)/bench.installed
	$(PYTEST) -m ""

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks

bench-onnx: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks.onnx_files

clean:
	rm -rf $(VENV) build dist out *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
