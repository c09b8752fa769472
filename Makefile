PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
QUICK_XLA = $$($(BIN)/python tests/xla_flags.py) --xla_backend_optimization_level
CORE := $(patsubst %,tests/core/test_%.py,solve free_energies ising)

.PHONY: run test test-all setup lint docs notebooks bench bench-tiny bench-gpu

run: setup
	$(BIN)/plefka reproduce

test: setup
	$(PYTEST) -m "not slow"

test-all: setup
	$(PYTEST) -m "$(ONLY)"
	PLEFKA_TEST_DEFAULTS=1 $(PYTEST) -m "not float64" $(CORE)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/mkdocs build

notebooks: setup
	XLA_FLAGS="$(QUICK_XLA)=1" $(BIN)/python notebooks/execute.py $(ARGS)

bench: setup
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/run.py $(ARGS)

# This checks answers and not times, so it does not need optimised code.
bench-tiny: setup
	XLA_FLAGS="$(QUICK_XLA)=0" $(BIN)/python benchmarks/run.py --tiny --out results/benchmarks-tiny.json

# This installs nothing. PYTHON needs only jax, equinox and optax.
# Without SciPy, the checks that need it are skipped.
bench-gpu: export PYTHONPATH := $(CURDIR)/src
bench-gpu:
	$(PYTHON) tests/test_device.py
	$(PYTHON) benchmarks/run.py batches straggler symmetry --out results/benchmarks-gpu.json $(ARGS)

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
