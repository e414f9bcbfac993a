PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/sandbox
	@$(BIN)/python examples/demo.py

# One more worker than cores, since the tests on a control plane spend much of their time waiting.
test: .venv/dev
	$(BIN)/python -m pytest -q -n 3 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks.live
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.history

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "Gangline needs Python 3.11 to 3.14; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The stamp is named after the extra that it installs.
.venv/sandbox .venv/dev: pyproject.toml | $(BIN)/pip
	@echo "Installing Gangline into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(@F)]'
	@touch $@
