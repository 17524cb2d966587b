# PYTHON only hosts uv, so any version will do. uv builds .venv with the interpreter that .python-version names.
PYTHON ?= python3
UV ?= .uv/bin/uv
BIN := .venv/bin
SYNCED := .venv/.synced

.PHONY: install demo test test-ci test-all lint

install: $(SYNCED)
	$(BIN)/kgrl compile

$(SYNCED): pyproject.toml uv.lock .python-version | $(filter .uv/%,$(UV))
	$(UV) sync --frozen --compile-bytecode
	touch $@

.uv/bin/uv:
	$(PYTHON) -m venv --clear .uv
	.uv/bin/pip install --quiet --disable-pip-version-check uv

demo: install
	$(BIN)/kgrl demo

test: install
	$(BIN)/pytest

test-ci: install
	$(BIN)/pytest -m 'slow and ci'

test-all: install
	$(BIN)/pytest -m ''

lint: $(SYNCED)
	$(BIN)/uv lock --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
