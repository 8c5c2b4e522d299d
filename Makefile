PYTHON ?= python3
MARKS ?= not extra
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
require_python = $(1) -c 'import sys; sys.version_info[:2] == (3, 11) or sys.exit(\
	"The pinned versions need Python 3.11, not " + sys.version.split()[0] + ". Remove any .venv, and run: make PYTHON=python3.11")'
QUICK := tests/objectives tests/trainer/test_ppo.py tests/trainer/test_grpo.py tests/trainer/test_dpo.py \
	tests/trainer/test_supervised.py tests/models/test_forward.py tests/rollout/test_decoding.py tests/rollout/test_sampler.py \
	tests/data/test_encoding.py tests/data/test_shapes.py tests/rewards/test_checks.py tests/cli/test_flags.py \
	tests/test_architecture.py tests/test_batch.py tests/test_docs.py tests/test_formats.py

.PHONY: install demo test test-quick test-all lint bench gpu vllm ecosystem

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt Makefile
	@test -x $(BIN)/python || { $(call require_python,$(PYTHON)) && $(PYTHON) -m venv .venv; }
	@$(call require_python,$(BIN)/python)
	$(PIP) torch
	$(PIP) --editable ".[accelerate,colossalai,deepspeed,images,math,mcp,openai,quantization,ray,report,serve,tensorboard,wandb,dev]"
	$(PIP) --no-deps colossalai  # its own pins would downgrade torch and transformers
	$(PIP) --no-deps trl  # the peer that tests and benchmarks compare with
	touch $@

demo: install
	$(BIN)/coati demo $(FLAGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(FLAGS)

test-quick:
	$(MAKE) test FLAGS="$(QUICK) $(FLAGS)"

test-all:
	$(MAKE) test MARKS=

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv-trl-ppo: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ trl==1.12.0  # its last with PPO

bench: install .venv-trl-ppo
	$(BIN)/python benchmarks/versus_trl.py $(FLAGS)
	$(if $(FLAGS),,$(BIN)/python benchmarks/families.py)

# It installs nothing, so it needs no network. Without a .venv, it takes $(PYTHON) as that is.
gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py $(FLAGS)

# In an environment of its own, because vLLM pins torch and transformers.
VLLM ?= vllm
vllm:
	test -x .venv-vllm/bin/python || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet $(VLLM) hypothesis pytest --editable ".[serve]"
	COATI_TEST_GPU=1 .venv-vllm/bin/python -m pytest tests/rollout/test_vllm.py $(FLAGS)

# These two need older releases of mcp and openai. So each gets an environment that takes all else from .venv.
.venv-openenv: RELEASE := openenv==0.10.0
.venv-verifiers: RELEASE := verifiers==0.4.0
.venv-openenv .venv-verifiers: | install
	$(BIN)/python -m venv $@
	echo $(abspath .venv)/lib/python3.11/site-packages > $@/lib/python3.11/site-packages/coati.pth
	$@/bin/python -m pip install --quiet --no-warn-conflicts $(RELEASE) || { rm -r $@; false; }

ecosystem: .venv-openenv .venv-verifiers
	.venv-openenv/bin/python -m pytest tests/agents/test_ecosystem.py -k openenv $(FLAGS)
	.venv-verifiers/bin/python -m pytest tests/agents/test_ecosystem.py -k verifiers $(FLAGS)
