PYTHON ?= python3
BIN := .venv/bin
DIGITS := models/digits.onnx --inputs models/digits_inputs.npz

.PHONY: demo test test-long lint

# The bundled model: will it run, what does it predict, is it right.
demo: .venv/installed
	$(BIN)/gpufsa support $(DIGITS)
	@echo
	$(BIN)/python models/accuracy.py
	@echo
	$(BIN)/gpufsa compare $(DIGITS) --no-fallback

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto --dist worksteal -m "not long"

test-long: .venv/installed-dev
	$(BIN)/pytest -q -m long

lint: .venv/installed-dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --disable-pip-version-check -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q --disable-pip-version-check -e ".[dev]"
	touch $@
