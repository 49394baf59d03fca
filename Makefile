# Everything installs into .venv. TORCH names the build of torch to install.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TRANSFORMERS ?= transformers
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-oldest test-newest lint wheel-check stress gpu-check gpu-speed bench evidence

demo: $(VENV)/base
	$(BIN)/python train_ppo.py

test: $(VENV)/dev
	$(BIN)/python -m pytest -n 2

# The two ends of the supported range, each in an environment of its own.
test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=torch==2.11.0 TRANSFORMERS=transformers==5.17.0

test-newest:
	rm -rf .venv-newest
	$(MAKE) test VENV=.venv-newest TORCH=torch

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: $(VENV)/dev
	$(BIN)/python -m tests.wheel

stress: $(VENV)/dev
	$(BIN)/python -m tests.stress

# In your own environment, with the torch that came with your GPU. They install nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

gpu-speed:
	$(PYTHON) -m benchmarks.gpu_speed

# Each is a file of rows, or a hub data set.
ALPACA ?= tatsu-lab/alpaca
HH ?= Anthropic/hh-rlhf
CHATS ?= HuggingFaceH4/no_robots
IMDB ?= stanfordnlp/imdb

bench: $(VENV)/dev
	$(BIN)/python -m benchmarks.steps --alpaca $(ALPACA) --hh $(HH)
	$(BIN)/python -m benchmarks.fused
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.decode_step
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.preparing --chats $(CHATS)

evidence: $(VENV)/dev
	$(BIN)/python -m course.exact
	$(BIN)/python -m benchmarks.headlines --seeds 0 1 2
	$(BIN)/python -m benchmarks.learn_defaults --imdb $(IMDB)
	$(BIN)/python -m benchmarks.learn_ilql --imdb $(IMDB)
	$(BIN)/python -m benchmarks.learn_arithmetic
	$(BIN)/python -m benchmarks.learn_calculator
	$(BIN)/python -m benchmarks.svamp --only rule start PPO GRPO retries open --picture docs/images/svamp.png
	$(BIN)/python -m benchmarks.learn_walks

$(VENV)/base: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' '$(TRANSFORMERS)' -r requirements.txt
	touch $@

$(VENV)/dev: $(VENV)/base pyproject.toml
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
