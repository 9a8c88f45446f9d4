PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/has-demo
	$(BIN)/nopad demo

test: .venv/has-dev
	$(BIN)/pytest -q

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that the demo does not install the test tools.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
