# Each target makes its own virtual environment. Only Python 3.11+ and make are needed.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
# The tests start resay hundreds of times, and each start would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo up test lint docs

demo: .venv/.run  ## Show misses, hits, twins and a batch on temporary servers
	@$(BIN)/resay demo $(ARGS)

up: .venv/.run  ## Run RabbitMQ, Redis, a worker and a gateway until Ctrl-C
	@$(BIN)/resay up $(ARGS)

test: .venv/.dev  ## The tests, on real RabbitMQ and Redis
	$(PYTEST) -n 6 --dist loadfile $(ARGS)

lint: .venv/.dev  ## Style, types, and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict service
	$(BIN)/lint-imports

docs: .venv/.dev  ## Write the reference of commands, settings and messages from the code
	$(BIN)/python docs/generate.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "resay needs Python 3.11+: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[local]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[local,bucket,tables,aws,google,azure,sdk,otel,langgraph,test,lint]'
	@touch $@ .venv/.run

# The suites that need more than Python packages each bring their own targets.
-include tests/*/targets.mk benchmarks/targets.mk
