PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-learning lint docs gpu

demo: .venv/installed
	mkdir -p runs
	out=$$(mktemp -d runs/demo-XXXX) && \
	$(BIN)/tdmarl train vmas/navigation --env_kwargs '{"n_agents": 3}' --out $$out && \
	$(BIN)/tdmarl eval $$out

test: .venv/installed-dev
	$(PYTEST) -m 'not slow and not learning'

test-slow: .venv/installed-dev
	$(PYTEST) -m 'slow and not learning'

test-learning: .venv/installed-dev
	$(PYTEST) -m learning

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build

# In an environment of your own, with a CUDA build of torch and the dev extra.
gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 -m cuda tests/test_cuda.py
	$(PYTHON) benchmarks/gpu.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
