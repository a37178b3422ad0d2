PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: serve test lint

# Pass a model and flags with ARGS, as in: make serve ARGS="HuggingFaceTB/SmolLM2-360M-Instruct --port 8080"
serve: .venv/installed
	$(BIN)/tooljig serve $(ARGS)

test: .venv/installed
	$(BIN)/pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(TORCH) --editable '.[dev]'
	touch $@
