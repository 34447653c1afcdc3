PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test sweep families lint bench install

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -n logical --maxprocesses 8 --dist worksteal

sweep: $(INSTALLED)
	$(BIN)/python -m pytest -n logical --dist worksteal --sweep -m "emulated or sweep"

families: $(INSTALLED)
	$(BIN)/python -m tests.support.families_table docs/families.md

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.models

install: $(INSTALLED)

# TORCH pins a build, as in `make test TORCH=torch==2.13.0`.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(TORCH) -e ".[dev]"
	touch $@
