PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# tilelang brings its own TVM, which cannot be installed beside apache-tvm.
TILELANG_VENV ?= .venv-tilelang
# pip compiles nothing here, so each module that is used is compiled once, and not by every process that imports it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-tvm test-tilelang lint

demo: $(VENV)/.tvm
	$(BIN)/python tutorials/02_llama_mlp.py

# The second environment is installed while the first one's tests run. Two installs at once would share an egg-info.
test: $(VENV)/.dev
	$(MAKE) -j2 test-tvm $(TILELANG_VENV)/.dev
	$(MAKE) test-tilelang

test-tvm: lint
	$(BIN)/python -m pytest -q -n auto

test-tilelang: $(TILELANG_VENV)/.dev
	$(TILELANG_VENV)/bin/python -m pytest -q -n auto tests/tilelang

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python $(TILELANG_VENV)/bin/python: %/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/.tvm: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[tvm]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[tvm,dev]"
	touch $@ $(VENV)/.tvm

$(TILELANG_VENV)/.dev: pyproject.toml | $(TILELANG_VENV)/bin/python
	$(TILELANG_VENV)/bin/python -m pip install -q --no-compile -e ".[tilelang]" torch==2.13.0 "triton>=3.6,<3.10" pytest pytest-xdist
	touch $@
