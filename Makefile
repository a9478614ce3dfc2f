PYTHON ?= python3
VENV ?= .venv
JOBS ?= 4
BIN := $(VENV)/bin
NEWEST := .venv-newest
OLDEST := .venv-oldest
OLDEST_KUBERNETES := 1.29

.PHONY: test test-newest test-oldest lint demo simulate soak converge bench

# The programs are installed first, where progress shows and no test's time limit applies. If that
# fails, the tests that need them say so. The source is compiled first, since hundreds of tests start a
# process, and with PYTHONDONTWRITEBYTECODE each would compile it again.
test: lint
	$(BIN)/python -m compileall -q watcher handlers tests/support
	-$(BIN)/python -c "from watcher.testing.programs import find_program; find_program('kube-apiserver')"
	$(BIN)/python -m pytest -n $(JOBS) --ignore=tests/bench $(ARGS)

test-newest: $(VENV)/.installed-test
	test -x $(NEWEST)/bin/pip || $(BIN)/python -c "from pathlib import Path; from watcher.testing import conda; \
		conda.install(Path('$(NEWEST)').resolve(), ['python=3.14', 'pip'])"
	$(MAKE) VENV=$(NEWEST) $(NEWEST)/.installed-test
	$(NEWEST)/bin/python -m compileall -q watcher handlers tests/support
	$(NEWEST)/bin/python -m pytest -n $(JOBS) --ignore=tests/bench --ignore=tests/real $(ARGS)

test-oldest: $(OLDEST)/.installed-oldest $(OLDEST)/kubernetes/bin/kube-apiserver
	$(OLDEST)/bin/python -m compileall -q watcher handlers tests/support
	KUBEBUILDER_ASSETS=$(abspath $(OLDEST))/kubernetes/bin \
		$(OLDEST)/bin/python -m pytest -n $(JOBS) --ignore=tests/bench $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.installed-test
	$(BIN)/python -m tests.demo $(ARGS)

simulate: $(VENV)/.installed-test
	$(BIN)/python -m tests.simulation $(ARGS)

soak: $(VENV)/.installed-test
	$(BIN)/python -m tests.soak $(ARGS)

converge: $(VENV)/.installed-test
	$(BIN)/python -m tests.convergence $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m tests.bench $(ARGS)

# An existing environment is added to, never made again.
$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('Python 3.11 or later is needed: make PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-test: setup.cfg setup.py | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[test,postgres,rules]"
	@touch $@

$(VENV)/.installed-bench: $(VENV)/.installed-test
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	@touch $@

# Each NAME>=VERSION in setup.cfg becomes NAME==VERSION.
$(OLDEST)/.installed-oldest: setup.cfg setup.py
	$(MAKE) VENV=$(OLDEST) $(OLDEST)/bin/pip
	sed -nE 's/^ +([A-Za-z0-9_.-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt --editable ".[test,postgres,rules]"
	@touch $@

$(OLDEST)/kubernetes/bin/kube-apiserver: | $(OLDEST)/.installed-oldest
	$(OLDEST)/bin/python -c "from pathlib import Path; from watcher.testing import conda; \
		conda.install(Path('$(OLDEST)/kubernetes').resolve(), \
		['kubernetes-server=$(OLDEST_KUBERNETES)', 'kubernetes-client=$(OLDEST_KUBERNETES)', 'etcd'])"
