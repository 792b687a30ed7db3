PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test quick drills lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/seatrial run

test: quick
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m 'slow and not extended' --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: install
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -m 'not slow' --numprocesses auto --maxprocesses 4 --dist loadfile

drills: install
	$(BIN)/pytest -m 'drill or extended'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
