PYTHON ?= python3
BIN := .venv/bin
# All that an install depends on or makes, by content. Dates would miss a deleted source or
# library, a checkout that has moved, and a compiler that came later.
STATE := { pwd; command -v c++ nvcc; echo "$$CXX $$CUDA_HOME"; cksum pyproject.toml setup.py; \
	find csrc sgg/native -type f \( -path 'csrc/*' -o -name '*.so' \) -exec cksum {} + | LC_ALL=C sort; }

.PHONY: install reinstall browser demo docs test test-slow test-bounds

install:
	@$(STATE) | cmp -s - .venv/installed || $(MAKE) --no-print-directory reinstall

reinstall:
	rm -f .venv/installed sgg/native/*.so
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	@$(STATE) > .venv/installed

browser: install
	sh tools/install_browser.sh $(BIN)/python

demo: install
	$(BIN)/sgg demo --out output/demo

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: browser docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

test-slow: browser
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow --numprocesses 2 --dist worksteal --durations 20

test-bounds: browser
	OMP_NUM_THREADS=1 $(BIN)/python tools/lower_bounds.py
