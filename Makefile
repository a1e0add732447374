PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
SAMPLES := raymeta/bundled

.PHONY: install models quickstart test test-slow lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python scripts/install_parser.py
	touch $@

# For machines that lose the network before they run the quickstart or the slow tests.
models: $(INSTALLED)
	$(BIN)/python -c 'import raymeta, sys; list(map(raymeta.load, sys.argv[1:]))' \
		sentence-transformers/all-MiniLM-L6-v2 google/bert_uncased_L-2_H-128_A-2

quickstart: OUT := runs/quickstart-$(shell date +%Y%m%d-%H%M%S)
quickstart: $(INSTALLED)
	$(BIN)/raymeta train quickstart --output $(OUT)/run
	$(BIN)/raymeta adapt $(OUT)/run $(SAMPLES)/labelled.csv --output $(OUT)/adapted
	$(BIN)/raymeta predict $(OUT)/adapted $(SAMPLES)/unlabelled.csv

test: $(INSTALLED)
	$(BIN)/pytest -q -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
