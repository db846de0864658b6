# Needs only make and the Python of .python-version. Everything is installed into $(VENV).
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
TESTS ?=
# For example BENCH='workloads --scales 1 --timeout 60'. BENCH=--help lists the options.
BENCH ?=
# PEERS='peers pyro' adds Pyro, whose PyTorch takes most of a gigabyte.
PEERS ?= peers

BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# Two test processes fill two cores, so runs start no workers of their own unless they name them.
PYTEST := LOKY_MAX_CPU_COUNT=1 $(BIN)/pytest --numprocesses 2
PACKAGES := upix_blackjax upix_smc 'upix_vi[flow]' $(wildcard plugins/upix-*)

.PHONY: demo readme test check lint docs bench

demo: $(VENV)/.demo
	$(BIN)/python scripts/run_readme.py

# Regenerates the output and the figure that the README shows.
readme: $(VENV)/.demo
	$(BIN)/python scripts/run_readme.py --update

test: $(VENV)/.all
	$(PYTEST) --quiet $(TESTS)

# The long statistical checks, and those that build and install the wheels.
check: $(VENV)/.all
	$(PYTEST) --quiet -m slow $(TESTS)

lint: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.all
	$(BIN)/mkdocs build --strict

# Eryn needs an older NumPy, so the peers have an environment of their own.
bench: $(VENV)/.all
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-peers
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV)-peers/bin/python \
		--torch-backend cpu $(addprefix --group=,$(PEERS))
	$(BIN)/python benchmarks/suite.py --peers $(VENV)-peers/bin/python $(BENCH)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.demo: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[examples]'
	touch $@

$(VENV)/.all: pyproject.toml $(wildcard upix_*/pyproject.toml plugins/*/pyproject.toml) | $(BIN)/uv
	$(INSTALL) --editable '.[arviz,examples,plot]' --group dev $(addprefix --editable=./,$(PACKAGES))
	touch $@
