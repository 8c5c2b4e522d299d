PYTHON ?= python3
MARKS ?= not extra
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test test-all lint bench gpu vllm

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[accelerate,colossalai,deepspeed,math,quantization,ray,report,tensorboard,wandb,dev]"
	$(PIP) --no-deps colossalai  # its own pins would downgrade torch and transformers
	$(PIP) --no-deps trl  # the peer that tests and benchmarks compare with
	touch $@

demo: install
	$(BIN)/coati demo $(FLAGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(FLAGS)

test-all:
	$(MAKE) test MARKS=

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv-trl-ppo trl==1.12.0  # its last with PPO
	PYTHONPATH=.venv-trl-ppo $(BIN)/python benchmarks/versus_trl.py $(FLAGS)

gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	COATI_TEST_GPU=1 $(BIN)/python -m pytest tests/gpu
	./test_ci.sh
	$(MAKE) bench
	$(BIN)/python benchmarks/scaling.py

# In an environment of its own, because vLLM pins torch and transformers.
VLLM ?= vllm
vllm:
	test -x .venv-vllm/bin/python || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet $(VLLM) hypothesis pytest --editable .
	COATI_TEST_GPU=1 .venv-vllm/bin/python -m pytest tests/rollout/test_vllm.py $(FLAGS)
