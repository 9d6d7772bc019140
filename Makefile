# Needs only Python 3 and make. uv, Python 3.14 and the packages are installed into this folder.
UV := $(or $(shell command -v uv),.bootstrap/bin/uv)
BIN := .venv/bin
PEERS := .peers

.PHONY: install demo test test-cluster test-kernels test-peers lint docs peers constraints

install: .venv/.installed

demo: install
	$(BIN)/python tools/demo_corpus.py runs/demo-text
	$(BIN)/ropewalk train configs/demo.yaml
	$(BIN)/ropewalk generate runs/demo --temperature 0.7 --top-k 40 --seed 0 \
		--prompt 'The "for" statement' --prompt 'def read(self, size):'
	rm -rf runs/demo-hf
	$(BIN)/ropewalk convert runs/demo runs/demo-hf --to hf
	$(BIN)/ropewalk eval sweep runs/demo-hf --text runs/demo-text/valid.jsonl \
		--lengths 128,256,512 --max-windows 128 --output runs/demo-sweep

test: install
	$(BIN)/pytest -n 2

# Real processes and schedulers. As root, with the Debian packages that .ci/run installs.
test-cluster: install
	$(BIN)/pytest tests/cluster/test_*.py

# Interprets and compiles for accelerators, without one.
# CUDA's compiler (1.1 GB) gets an environment of its own.
test-kernels: .venv-h100/.installed
	.venv-h100/bin/pytest -n 2 tests/kernels/test_*.py

# Against transformers itself, on tiny models and on real ones, which it downloads (6 GB).
test-peers: install $(PEERS)/torch
	$(UV) pip install -q -p .venv -c constraints.txt -e '.[harness]'
	ROPEWALK_PEER_PYTHON=$(abspath $(PEERS))/torch/bin/python $(BIN)/pytest tests/peers/test_*.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python tools/reference.py

peers: $(PEERS)/torch

$(PEERS)/torch: | $(UV)
	UV=$(abspath $(UV)) sh tools/peers/install.sh $(PEERS)

constraints: | $(UV)
	$(UV) pip compile -q --extra dev --extra compile --universal --no-header --no-annotate \
		pyproject.toml -o constraints.txt

.venv-h100/.installed: EXTRA := compile
.venv/.installed .venv-h100/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --allow-existing $(@D)
	$(UV) pip install -q --compile-bytecode -p $(@D) -c constraints.txt -e '.[dev$(EXTRA:%=,%)]'
	touch $@

# Some systems ship Python without venv, and others without pip.
.bootstrap/bin/uv:
	(python3 -m venv .bootstrap && .bootstrap/bin/pip install -q uv) \
		|| python3 -m pip install -q --upgrade --target .bootstrap uv
