# Needs only Python 3 and make. uv, Python 3.12 and the packages are installed into this folder.
UV := $(or $(shell command -v uv),.bootstrap/bin/uv)
BIN := .venv/bin

.PHONY: install demo test lint peers constraints

install: .venv/.installed

demo: install
	$(BIN)/python tools/demo_corpus.py runs/demo-text
	$(BIN)/ropewalk train configs/demo.yaml
	$(BIN)/ropewalk generate runs/demo --temperature 0.7 --top-k 40 --seed 0 \
		--prompt 'The "for" statement' --prompt 'def read(self, size):'

test: install
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

peers: | $(UV)
	UV=$(abspath $(UV)) sh tools/peers/install.sh .peers

constraints: | $(UV)
	$(UV) pip compile -q --extra dev --universal --python-version 3.12 --no-header --no-annotate \
		pyproject.toml -o constraints.txt

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --allow-existing .venv
	$(UV) pip install -q -p .venv -c constraints.txt -e '.[dev$(EXTRA:%=,%)]'
	touch $@

# Some systems ship Python without venv, and others without pip.
.bootstrap/bin/uv:
	(python3 -m venv .bootstrap && .bootstrap/bin/pip install -q uv) \
		|| python3 -m pip install -q --upgrade --target .bootstrap uv
