PYTHON ?= python3
VENV ?= .venv
# What pip is asked for. Name a version, or add an index, to choose a CPU-only or a CUDA build.
TORCH ?= torch
BIN := $(VENV)/bin
INSTALLER ?= $(BIN)/pip

.PHONY: demo quick test checks pytest test-all install tutorials

demo: install
	$(BIN)/site-interp demo

quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet -m "not slow"

test: checks pytest

checks: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not extra"

test-all: test
	$(BIN)/pytest -m extra

# Runs the tutorials from nothing, and stores each result under its code.
tutorials: install
	rm -rf docs/tutorials/runs docs/tutorials/figures
	HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_VERBOSITY=error \
		$(BIN)/jupyter execute --inplace docs/tutorials/*.ipynb

install: $(VENV)/.installed

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.torch
	$(INSTALLER) install --quiet --editable '.[dev]'
	touch $@
