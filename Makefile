PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[accelerate,colossalai,deepspeed,report,tensorboard,wandb,dev]"
	$(PIP) --no-deps colossalai  # its own pins would downgrade torch and transformers
	touch $@

demo: install
	$(BIN)/coati demo $(FLAGS)

test: install
	$(BIN)/python -m pytest $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(PIP) --no-deps trl==1.12.0
	$(BIN)/python benchmarks/versus_trl.py $(FLAGS)
