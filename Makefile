PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RUNNABLE := .venv/.runnable

.PHONY: demo test unit soak oldest versions gpu-test bench lint dashboard image-test clean

demo: $(RUNNABLE)
	$(BIN)/outlast demo

test: $(INSTALLED)
	$(BIN)/pytest -n 3 $(ARGS)

unit: $(INSTALLED)
	$(BIN)/pytest tests/unit $(ARGS)

soak: $(INSTALLED)
	FUZZ_FACTOR=20 $(BIN)/pytest -n 3 -rP --timeout 3600 -m 'soak or fuzz' $(ARGS)

oldest: .oldest/.installed
	.oldest/bin/pytest -n 2 -m '' tests/e2e/test_protect.py tests/e2e/test_loaders.py $(ARGS)

versions:
	tests/versions.sh $(ARGS)

# It installs nothing, so that it runs on a machine with no network.
gpu-test:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) tests/run_on_gpu.py $(ARGS)

bench: .peers/.installed
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports --no-cache

dashboard: $(INSTALLED)
	$(BIN)/python helm/dashboard.py > helm/files/dashboard.json

image-test:
	tests/image.sh

# Without the frameworks and the tools, which take longer to install than the demo takes to run.
$(RUNNABLE): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ $(RUNNABLE)

.peers/.installed: $(INSTALLED) benchmarks/peers.txt
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet -c constraints.txt -r benchmarks/peers.txt
	touch $@

.oldest/.installed: pyproject.toml constraints.txt tests/oldest.txt
	$(PYTHON) -m venv .oldest
	.oldest/bin/pip install --quiet -c constraints.txt -c tests/oldest.txt -e '.[dev]'
	touch $@

clean:
	rm -rf .venv .oldest .versions .peers .tools build dist *.egg-info
