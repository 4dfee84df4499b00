PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
# Named after the pins, so that other pins install again.
INSTALLED := $(VENV)/.installed-$(firstword $(shell cksum < "$(CONSTRAINTS)"))

.PHONY: demo test lint benchmark

demo: $(INSTALLED)
	$(BIN)/reprokit minify examples/attention_over_heads.py

test: lint
	$(BIN)/pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/run.py

$(INSTALLED): setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c "$(CONSTRAINTS)" -e ".[dev,sweep]"
	rm -f $(VENV)/.installed-*
	touch $@
