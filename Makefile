PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: test test-slow test-old-torch lint demo bench docs matrix upstream-check apply-series refresh-series

$(READY): $(wildcard requirements/*.txt) pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet -r requirements/dev.txt -e .
	touch $@

test: $(READY)
	$(BIN)/pytest -q -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -m slow

OLD := .tox/old-torch
$(OLD)/.ready: requirements/old-torch.txt
	micromamba create -q -y -p $(abspath $(OLD)) -c conda-forge python=3.11 'pytorch=2.6.*=cpu_generic*' pip numpy
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(OLD)/bin/python -m pip install --quiet -r $<
	touch $@

test-old-torch: $(OLD)/.ready
	$(OLD)/bin/python -m pytest -q tests/test_like_unpatched.py tests/issues/test_peft_2415.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: $(READY)
	$(BIN)/python -m tools.demo

SUITES ?= zero3 fsdp step scale
bench: $(READY)
	$(BIN)/python -m benchmarks.run $(SUITES)
	$(BIN)/python -m benchmarks.report outputs/results.json outputs

docs: $(READY)
	$(BIN)/python -m tools.patch_table
	$(BIN)/python -m benchmarks.report benchmarks/results.json docs

matrix: $(READY)
	$(BIN)/tox run $(if $(ENVS),-e $(ENVS))

upstream-check: $(READY)
	$(BIN)/python -m tools.upstream_check

apply-series refresh-series: %-series:
	$(PYTHON) -m tools.series $* "$(LIBRARY)" "$(CHECKOUT)"
