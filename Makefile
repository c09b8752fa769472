PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin

.PHONY: run test setup lint bench

run: setup
	$(BIN)/plefka reproduce

test: setup
	$(BIN)/python -m pytest -n 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup $(PEERS)/installed
	for name in solve train fit lattice; do $(BIN)/python benchmarks/bench_$$name.py || exit 1; done
	$(PEERS)/bin/python benchmarks/bench_bethe.py

# PGMax pins an old JAX, on which it is far slower, so it goes in without its dependencies.
$(PEERS)/installed: pyproject.toml
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --editable . numba
	$(PEERS)/bin/python -m pip install --quiet --no-deps pgmax==0.6.1
	touch $@

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
