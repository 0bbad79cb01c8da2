PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
MAKERS := .venv/makers

.PHONY: run test test-slow test-engines lint bench bench-rest

run: $(INSTALLED)
	$(BIN)/moecheck run $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n 2 -m "not slow and not engines" $(ARGS)

test-slow: $(INSTALLED) $(MAKERS)/installed
	$(BIN)/pytest -n 2 -m slow $(ARGS)

test-engines: $(INSTALLED)
	MOECHECK_TEST_CUDA=1 $(BIN)/pytest -m engines tests/test_engines.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DATA is a folder with gsm8k/{train,test}.jsonl and scitldr/test.jsonl; see docs/benchmarks.md.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/against_lm_eval.py --data $(DATA) $(ARGS)
	$(BIN)/python benchmarks/authors_loop.py

bench-rest: $(INSTALLED)
	$(BIN)/python benchmarks/against_generate_batch.py
	$(BIN)/python benchmarks/audit_cost.py
	$(BIN)/python benchmarks/scan_cost.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/report_cost.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(MAKERS)/installed: tests/makers/requirements.txt | $(INSTALLED)
	$(PYTHON) -m venv $(MAKERS)
	$(MAKERS)/bin/pip install --quiet --requirement $<
	touch $@
