PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test gpu-check lint cluster

demo: $(INSTALLED)
	$(BIN)/range-e3 demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# It installs nothing, since a GPU's node often has no network. Without .venv, it takes $(PYTHON) as that is.
gpu-check:
	PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(firstword $(wildcard $(BIN)/python) $(PYTHON)) scripts/gpu_check.py $(FLAGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch-cluster ships as source, and must be built against the torch that is installed. This takes some minutes.
cluster: $(INSTALLED)
	$(BIN)/python -m pip install --constraint constraints.txt --upgrade setuptools wheel
	$(BIN)/python -m pip install --constraint constraints.txt --no-build-isolation torch-cluster

$(INSTALLED): setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev,triton,xtb]"
	touch $@
