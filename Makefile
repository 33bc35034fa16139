# Each target sets up the environment that it needs, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN = .venv/bin

.PHONY: demo test docs bench format clean

demo: .venv/has-base
	$(BIN)/esmdriver demo

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

docs: .venv/has-docs
	$(BIN)/mkdocs build

bench: .venv/has-bench
	$(BIN)/python run/bench.py $(ARGS)

format: .venv/has-test
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf .venv build dist *.egg-info

.venv/has-base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable .
	touch $@

.venv/has-%: .venv/has-base
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@
