PYTHON ?= python3
# `make test TORCH=x.y.z` uses that release, in an environment of its own.
VENV ?= .venv$(if $(TORCH),-$(TORCH))
CONSTRAINTS ?= $(if $(TORCH),/dev/null,constraints.txt)
JOBS ?= 2
BIN := $(VENV)/bin
# Named after the pins, so that other pins install again.
INSTALLED := $(VENV)/.installed-$(firstword $(shell cksum < "$(CONSTRAINTS)"))

.PHONY: demo test test-ci test-all test-models lint schema benchmark

demo: $(INSTALLED)
	$(BIN)/reprokit minify examples/attention_over_heads.py

test: lint
	$(BIN)/pytest -n 2 -m "not (slow or models or whole_gpu)"

# What CI runs after `make test`.
test-ci: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS) -m "slow and not (long or models or whole_gpu)"

test-all: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS)

# Real architectures, and the tests that need a GPU to themselves.
test-models: $(INSTALLED)
	$(BIN)/python -m pip install -c "$(CONSTRAINTS)" -e ".[models]"
	$(BIN)/pytest -m "models or whole_gpu"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: $(INSTALLED)
	$(BIN)/python tests/report_schema.py > reprokit/report/schema.json

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/healthy_check.py
	$(BIN)/python benchmarks/python_repros.py

$(INSTALLED): setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c "$(CONSTRAINTS)" -e ".[dev,sweep]" $(if $(TORCH),"torch==$(TORCH)")
	rm -f $(VENV)/.installed-*
	touch $@
