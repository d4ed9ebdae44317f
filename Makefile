PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-all lint bench chaos

# Every install and download happens here, once.
setup: $(READY)

$(READY): pyproject.toml constraints.txt jobs/demo.yaml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,bench]"
	$(BIN)/python jobs/demo/fetch_model.py
	touch $@

demo: setup
	$(BIN)/truetune train jobs/demo.yaml
	@$(BIN)/python jobs/demo/compare.py
	@printf '\nSee the run in MLflow: $(BIN)/truetune ui\n'

test: setup
	$(BIN)/pytest -m "not slow"

test-all: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m tests.benchmarks.lora_speed

chaos: setup
	$(BIN)/python -m tests.chaos
