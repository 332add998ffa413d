PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: test test-slow test-old-torch lint demo bench docs matrix upstream-check own-tests apply-series refresh-series

$(READY): $(wildcard requirements/*.txt) pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet -r requirements/dev.txt -e .
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oracles -r requirements/oracles.txt
	touch $@

test: $(READY)
	$(BIN)/pytest -q -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -m "slow and not trainer$(if $(WITHOUT), and not $(WITHOUT))"

test-old-torch:
	$(MAKE) matrix ENVS=torch24,torch27,torch28,torch23

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: $(READY)
	@$(BIN)/python -m tools.demo

SUITES ?= zero3 fsdp step race formats experts dispatch plan long-context scale diffs
bench: $(READY)
	$(BIN)/python -m benchmarks.run $(SUITES)
	$(BIN)/python -m benchmarks.report outputs/results.json outputs

docs: $(READY)
	$(BIN)/python -m tools.patch_table
	$(BIN)/python -m benchmarks.report benchmarks/results.json docs

# conda-forge has CPU builds of old torch releases. The tox environments of these sets are made on top of them.
comma := ,
FROM_CONDA := torch23 torch24 torch27 torch28 llamafactory
CHOSEN := $(if $(ENVS),$(subst $(comma), ,$(ENVS)),$(FROM_CONDA))
.conda/llamafactory/.ready: EXTRA := 'torchaudio=*=cpu*' 'torchvision=*=cpu*'
.conda/%/.ready: requirements/%.txt
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge python=3.11 numpy $(EXTRA) \
		"pytorch=$$(sed -n 's/^torch==\([0-9.]*\).*/\1/p' $<)=cpu_generic*"
	touch $@

matrix: $(READY) $(patsubst %,.conda/%/.ready,$(filter $(FROM_CONDA),$(CHOSEN)))
	$(BIN)/tox run $(if $(ENVS),-e $(ENVS))

upstream-check: $(READY)
	$(BIN)/python -m tools.upstream_check

own-tests: $(READY)
	$(BIN)/python -m tools.own_tests $(DIFFS) $(if $(CHECKOUTS),--checkouts $(CHECKOUTS))

apply-series refresh-series: %-series:
	$(PYTHON) -m tools.series $* "$(LIBRARY)" "$(CHECKOUT)"
