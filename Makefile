SHELL := bash
PYTHON ?= python3
OUT ?= out
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# pip compiles no bytecode, since most of what it installs is never imported. Python then has to
# keep what it compiles, or each of the many processes that tests start would do it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-torch test-all lint bench bench-ops bench-onnx test-gpu bench-gpu test-arm clean

demo: $(VENV)/examples.installed
	$(BIN)/python examples/mnist.py

test: $(VENV)/dev.installed
	$(PYTEST)

# Under pytest's log handlers, PyTorch would format a report of every step of each trace.
test-torch: $(VENV)/test-torch.installed
	$(PYTEST) -p no:logging tests/pytorch

test-all: $(VENV)/bench.installed
	$(PYTEST) -m ""
	$(PYTEST) -m "" tests/pytorch

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	$(BIN)/python -m pip install --quiet --no-deps openvino # Without its telemetry client.
	$(BIN)/python -m benchmarks $(ROWS)

bench-ops: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks.sweep

bench-onnx: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks.onnx_files

# These two install nothing: they use $(PYTHON) as it is, on this checkout. Each is interrupted in
# time to end within eight minutes, and keeps what it prints in $(OUT).
define on_gpu
mkdir -p "$(OUT)/$@"
set -o pipefail; PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1 \
	timeout --verbose --signal INT --kill-after 10 465 $(PYTHON) $(1) 2>&1 | tee "$(OUT)/$@/log.txt"
endef

test-gpu:
	$(call on_gpu,-m pytest -m "gpu and not (peers or slow)" --require-gpu -v --tb short \
		-n auto --maxprocesses 16 --dist worksteal --continue-on-collection-errors \
		--junitxml "$(OUT)/$@/results.xml")

bench-gpu:
	$(call on_gpu,-m benchmarks.gpu --json "$(OUT)/$@/results.json")

test-arm:
	PYTHON=$(PYTHON) tests/arm/qemu.sh build/arm -q @tests/arm/tests.txt

clean:
	rm -rf $(VENV) build dist out *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
