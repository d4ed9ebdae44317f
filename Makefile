PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv-oldest
OLDEST_TORCH ?= 2.11
ON_OLDEST ?= cuda kernels distributed model losses train export job data cli tracking launch images
SIDE_BY_SIDE := --numprocesses 2 --dist loadgroup
export PATH := $(PATH):$(CURDIR)/.venv/programs/bin

.PHONY: setup demo test test-all test-cuda test-oldest gpu-report lint bench bench-gpu bench-counts generated chaos several-nodes

# Every install and download happens here, once.
setup: $(READY)

$(READY): pyproject.toml constraints.txt jobs/demo.yaml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev,bench]"
	$(BIN)/python -m compileall -qq -j 0 .venv/lib platform || true  # on every core, where pip would use one
	$(BIN)/python jobs/demo/fetch_model.py
	touch $@

demo: setup
	$(BIN)/truetune train jobs/demo.yaml
	@$(BIN)/python jobs/demo/compare.py
	@printf '\nSee the run in MLflow: $(BIN)/truetune ui\n'

test: setup
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not slow"

test-all: setup
	$(BIN)/pytest $(SIDE_BY_SIDE)

# Without the other tests' fixtures, so that it needs neither Ray nor MLflow.
test-cuda:
	PYTHONPATH=platform $(PYTHON) -m pytest --confcutdir=tests/cuda tests/cuda

# On the oldest release of each library that pyproject.toml accepts. That torch is gigabytes: OLDEST_TORCH=2.13 spares it.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest $(SIDE_BY_SIDE) -m "not slow" $(addprefix tests/,$(ON_OLDEST))

$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	sed -nE '/^(dependencies|chrf)/,/^(\]|all)/ s/.*"([a-z.-]+)(\[.*\])?>=([0-9.]+).*/\1==\3.*/p' pyproject.toml \
		| sed 's/^torch==.*/torch==$(OLDEST_TORCH).*/' > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable ".[dev]"
	touch $@

gpu-report:
	PYTHONPATH=platform $(PYTHON) -m tests.cuda.report

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs them all, and fails if any did. For a quick look: make bench BENCHMARKS="speed sampler_speed" BENCH_FLAGS="--rounds 1 --no-peer"
BENCHMARKS ?= speed distill_speed sampler_speed bf16_quality dpo_speed grpo_speed sweep_speed qlora_speed hybrid_speed \
	image_speed head_speed episode_speed
bench: setup
	status=0; for each in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$each $(BENCH_FLAGS) || status=1; done; exit $$status

bench-gpu:
	PYTHONPATH=platform $(PYTHON) -m benchmarks.gpu_speed

bench-counts: setup
	$(BIN)/python -m benchmarks.gpu_counts

# The JSON Schema, the tables of keys and of families, and the list of what is public.
generated: setup
	$(BIN)/python -m tools.key_tables
	$(BIN)/python -m tools.surface
	$(BIN)/python -m tools.family_table

chaos: setup
	$(BIN)/python -m tools.chaos

several-nodes: setup
	$(BIN)/python -m tools.several_nodes
