MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The GPU targets fetch nothing, so they use whichever Python already has the packages.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
FROM_SOURCE := PYTHONPATH=src$(if $(PYTHONPATH),:$(PYTHONPATH)) HF_HUB_OFFLINE=1 $(GPU_PYTHON) -P

.PHONY: serve test lint install gpu-check

serve: $(VENV)/serving
	exec $(BIN)/twinpool serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest -q -m "not gpu" $(FLAGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/developing

gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU")'
	$(FROM_SOURCE) -m pytest -q tests/kernels tests/gpu --ignore tests/kernels/test_compile.py

$(VENV)/serving: pyproject.toml
	scripts/install.sh $(PYTHON) $(VENV) .
	touch $@

$(VENV)/developing: pyproject.toml
	scripts/install.sh $(PYTHON) $(VENV) '.[dev]'
	touch $@ $(VENV)/serving
