PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: train test lint bench

train: .venv/.core
	$(BIN)/python -m pgtorch.train $(ARGS)

test: .venv/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --quiet --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/speed.py $(ARGS)
	$(BIN)/python benchmarks/commands.py

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.core
	$(INSTALL) ".[$*]"
	touch $@
