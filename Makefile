# `make demo` and `make test` set up .venv themselves.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
DATA ?= simulated

BIN := $(VENV)/bin
COMPATIBILITY := $(VENV)-compatibility
PYTEST := -m pytest -n 2 --dist loadfile -rs
# pandas 2.3 itself causes this warning in NumPy.
PYTEST_PANDAS_2 := $(PYTEST) -W "ignore:The 'generic' unit:DeprecationWarning"
SITE_PACKAGES := import site; print(site.getsitepackages()[0])
DEMO_OPTIONS_simulated :=
DEMO_OPTIONS_physionet := --physionet

ifeq ($(filter $(DATA),simulated physionet),)
$(error DATA must be simulated or physionet, not '$(DATA)')
endif

.PHONY: demo test lint docs compatibility newest

demo: $(VENV)/plot.installed
	$(BIN)/sklearn-caat demo $(DEMO_OPTIONS_$(DATA))

test: lint docs $(COMPATIBILITY)/installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)
	OMP_NUM_THREADS=1 $(COMPATIBILITY)/bin/python $(PYTEST_PANDAS_2) -m compatibility

# Every test, with the pandas and scikit-learn that lifelines and scikit-survival allow.
compatibility: $(COMPATIBILITY)/installed
	OMP_NUM_THREADS=1 $(COMPATIBILITY)/bin/python $(PYTEST_PANDAS_2)

# Python 3.15, for which scikit-survival has no build yet.
newest:
	PYENV_VERSION=3.15 $(MAKE) PYTHON=python3.15 VENV=.venv-newest .venv-newest/test.installed
	OMP_NUM_THREADS=1 .venv-newest/bin/python $(PYTEST)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/test.installed
	$(BIN)/mkdocs build --strict

$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[$*]'
	touch $@

# It falls back on the packages of $(VENV), so that torch is installed once.
$(COMPATIBILITY)/installed: $(VENV)/test.installed
	$(BIN)/python -m venv --clear $(COMPATIBILITY)
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE_PACKAGES)')')" \
		> "$$($(COMPATIBILITY)/bin/python -c '$(SITE_PACKAGES)')/fallback.pth"
	$(COMPATIBILITY)/bin/pip install --quiet --group compatibility
	touch $@
