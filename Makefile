PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: install demo test test-all test-vllm test-agents test-trl test-manual test-gpu gpu-report performance lint docs

install: .venv/installed

demo: .venv/installed
	$(BIN)/surefoot demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Adds a soak with random kills, every sharding case on both 2 and 3 workers, experts on 4, and building every kernel.
test-all:
	SUREFOOT_TEST_ALL=1 $(MAKE) test

# Against a real server. VLLM is the Python of an environment that has vLLM.
test-vllm: .venv/installed-dev
	SUREFOOT_TEST_VLLM=$(or $(VLLM),$(abspath $(BIN)/python)) $(BIN)/pytest -v tests/sampling/test_contract.py tests/rollout/test_frameworks.py -k vllm

test-agents: .venv/installed-dev
	$(INSTALL) openai-agents langgraph langchain-openai smolagents
	$(BIN)/pytest -v tests/rollout/test_frameworks.py

test-trl: .venv/installed-dev
	$(INSTALL) trl
	SUREFOOT_TEST_TRL=1 $(BIN)/pytest -v tests/importers/test_trl_parity.py

# The README, the tutorial and the guides as they are written, on the real models. It takes about an hour.
test-manual: .venv/installed-dev
	$(INSTALL) langgraph langchain-openai
	SUREFOOT_TEST_MANUAL=1 $(BIN)/pytest -s tests/test_manual.py

test-gpu: .venv/installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/test_gpu.py

# Installs nothing. It runs on the PYTHON that is given, or else on .venv's if there is one. PARTS picks some parts.
gpu-report:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) benchmarks/gpu_report.py $(PARTS)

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
