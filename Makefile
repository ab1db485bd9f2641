PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: install demo test test-all test-vllm test-agents test-environments test-trl test-manual test-ship test-floors test-gpu gpu-report performance lint docs

install: .venv/installed

demo: .venv/installed
	$(BIN)/surefoot demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Adds a soak with random kills, every sharding case on both 2 and 3 workers, experts on 4, every setting under every
# algorithm, the rest of the smaller grids, and building every kernel.
test-all:
	SUREFOOT_TEST_ALL=1 $(MAKE) test

# Against a real server. VLLM is the Python of an environment that has vLLM.
test-vllm: .venv/installed-dev
	SUREFOOT_TEST_VLLM=$(or $(VLLM),$(abspath $(BIN)/python)) $(BIN)/pytest -v tests/sampling/test_contract.py tests/rollout/test_frameworks.py -k vllm

test-agents: .venv/installed-dev
	$(INSTALL) openai-agents langgraph langchain-openai smolagents pydantic-ai-slim dspy litellm 'lm-eval[api]'
	$(BIN)/pytest -v tests/rollout/test_frameworks.py tests/rollout/test_text_completions.py

# In an environment of its own, since verifiers needs older versions of mcp and openai.
test-environments:
	$(PYTHON) -m venv build/environments
	build/environments/bin/pip install --quiet --disable-pip-version-check -e '.[openenv,verifiers]' openenv hypothesis pytest
	build/environments/bin/pytest -v tests/rollout/test_libraries.py

test-trl: .venv/installed-dev
	$(INSTALL) trl
	SUREFOOT_TEST_TRL=1 $(BIN)/pytest -v tests/importers/test_trl_parity.py

# The README, the tutorial and the guides as they are written, on the real models. It takes about an hour.
test-manual: .venv/installed-dev
	$(INSTALL) langgraph langchain-openai
	SUREFOOT_TEST_MANUAL=1 $(BIN)/pytest -s tests/test_manual.py

# The tutorial's model in transformers 4 and 5, llama-server and Ollama. Both programs are on PATH, and LLAMA_CPP is
# llama.cpp's source folder. OLD_PYTHON is the Python of an environment with transformers 4.57, which is otherwise made.
test-ship: .venv/installed-dev $(if $(OLD_PYTHON),,build/transformers-4/installed)
	SUREFOOT_TEST_SHIP=$(or $(OLD_PYTHON),$(abspath build/transformers-4/bin/python)) $(BIN)/pytest -s tests/shipping/test_other_readers.py

# On the oldest version of each dependency that pyproject.toml allows. TESTS picks some tests.
FLOORS ?= build/floors
test-floors:
	$(PYTHON) -m venv $(FLOORS)
	sed -n '/^dependencies/,/^]/s/^ *"\([^">]*\)>=\([^",]*\).*/\1==\2/p' pyproject.toml > $(FLOORS)/pins.txt
	$(FLOORS)/bin/pip install --quiet --disable-pip-version-check -c $(FLOORS)/pins.txt -e . hypothesis openai pytest
	$(FLOORS)/bin/pytest $(TESTS)

test-gpu: .venv/installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/test_gpu.py

# Installs nothing. It runs on the PYTHON that is given, or else on .venv's if there is one. PARTS picks some parts,
# and DEADLINE bounds the seconds of all.
gpu-report:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) benchmarks/gpu_report.py $(PARTS) $(if $(DEADLINE),--deadline $(DEADLINE))

# Every figure of docs/performance.md. DATA holds the public data sets, and VLLM is the Python of an environment with vLLM.
performance: .venv/installed-dev
	$(BIN)/python benchmarks/performance.py $(or $(DATA),$(SUREFOOT_TEST_DATA)) $(PARTS) $(if $(VLLM),--vllm $(VLLM))

docs: .venv/installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first, so that a build which is already there, or which pip is set up to prefer, is the one that stays.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) $$(grep '^torch==' constraints.txt)
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -e '.[dev]'
	touch $@

# It finds torch in .venv, so that there is no second copy.
build/transformers-4/installed: | .venv/installed
	$(BIN)/python -m venv $(@D)
	realpath $(BIN)/../lib/python*/site-packages > $$(echo $(@D)/lib/python*/site-packages)/shared.pth
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts 'transformers==4.57.*'
	touch $@
