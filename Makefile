PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check bench-setup

demo: .venv/.run
	$(BIN)/rotagate demo $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -q -n 3 $(ARGS)

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-setup: .venv/.bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e . && touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]' && touch $@

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev,bench]' && touch $@
