PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-lowest bench

demo: .venv/.feint
	$(BIN)/feint demo

docs: .venv/.dev
	$(BIN)/mkdocs serve

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The tests with the lowest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.dev
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses 2 --dist worksteal

# Installs the baselines (two without their outdated pins); docs/benchmarks.md has the command for each figure.
bench: .venv/.feint
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/pip install --quiet --no-deps torchattacks adv-lib

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.feint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/.feint

.venv-lowest/.dev: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv
	.venv-lowest/bin/uv pip install --python .venv-lowest --resolution lowest-direct --editable ".[dev]"
	touch $@
