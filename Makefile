PYTHON ?= python3
# The version that the tests are run with. Users may have any that setup.py allows.
TORCH ?= torch==2.13.0
BIN := .venv/bin
FULL := .venv-full/bin
PYTEST := -m pytest -n 2 --dist worksteal

.PHONY: demo demo-search demo-table test test-core lint test-differential test-frameworks test-hangs test-report test-versions test-matrix test-install test-clusters test-gpu \
	soak faults simulate histories bench bench-scale bench-resume bench-hangs bench-verdict bench-search

demo: .venv/ready
	$(BIN)/python examples/digits/train.py -m model=linear,mlp optimizer=sgd,adam

SEARCH_DIR := multirun/search-$(shell date +%Y-%m-%d-%H-%M-%S)
demo-search: .venv/ready
	$(BIN)/python examples/digits/train.py -m -cn search hydra.sweep.dir=$(SEARCH_DIR)
	$(BIN)/hydra-ddp report $(SEARCH_DIR)

TABLE_DIR := multirun/table-$(shell date +%Y-%m-%d-%H-%M-%S)
demo-table: .venv/ready
	$(BIN)/hydra-ddp run examples/optimizers/train.py optimizer=sgd,adam,adagrad dataset=digits,wine,breast_cancer \
		hydra.sweep.dir=$(TABLE_DIR)
	$(BIN)/hydra-ddp table $(TABLE_DIR) --rows optimizer --cols dataset --show test_acc:max

test: .venv/ready
	$(BIN)/python $(PYTEST) -m quick

test-core: .venv/ready
	$(BIN)/python $(PYTEST) -m 'not quick' tests/core

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-differential: .venv/ready
	$(BIN)/python $(PYTEST) tests/differential

# Hydra's Optuna sweeper pins Optuna 2.10 in this environment, so the search's tests run again on that version.
test-frameworks: .venv-full/ready
	$(FULL)/python $(PYTEST) tests/frameworks $(wildcard tests/*/test_search.py) tests/unit/test_samplers.py tests/unit/test_repeats.py

test-hangs: .venv-full/ready
	$(FULL)/python -m pytest tests/hangs

# The tests that lean on Hydra, by words in their markers, files or names. `ON_HYDRA=` runs all unit and core tests.
ON_HYDRA ?= (quick and not simulation) or hydras or caller or test_hydra_suites.py or test_callbacks.py \
	or test_composing.py or test_environment.py or test_guards.py or test_plugin.py or test_rerun.py or test_optuna.py
test-versions: .venv-hydra14/ready
	.venv-hydra14/bin/python $(PYTEST) -k '$(ON_HYDRA)' tests/unit tests/core tests/frameworks/test_optuna.py

# Needs micromamba. `ONLY='2.7 newest'` picks environments.
test-matrix:
	PYTHONPATH=tests $(PYTHON) -m matrix $(ONLY)

# Needs Debian's chromium and firefox-esr.
test-report: .venv/ready
	$(BIN)/python -m pytest tests/report

test-install: .venv/ready
	$(BIN)/python $(PYTEST) tests/install

# Needs root: see CONTRIBUTING.md.
test-clusters: .venv-full/ready
	$(FULL)/python -m pytest tests/clusters

# With the active Python, whose torch fits the machine's driver.
test-gpu:
	REQUIRE_GPU=1 $(PYTHON) -m pytest tests/core/test_gpu.py

soak: .venv/ready
	$(BIN)/python -m pytest tests/soak/test_gloo_exit.py

JOBS ?= 300
SEED ?= 0
faults: .venv/ready
	FAULT_JOBS=$(JOBS) FAULT_SEED=$(SEED) $(BIN)/python -m pytest -s tests/soak/test_fault_run.py

SCHEDULES ?= 100000
simulate: .venv/ready
	PYTHONPATH=tests $(BIN)/python -m simulation $(SCHEDULES)

SEQUENCES ?= 2000
histories: .venv/ready
	SEQUENCES=$(SEQUENCES) $(BIN)/python -m pytest --timeout 0 tests/unit/test_folder_histories.py

# Beside other tools, or with BASE=COMMIT beside that commit of this project.
bench: .venv-full/ready
	$(FULL)/python $(if $(BASE),benchmarks/beside.py '$(BASE)',benchmarks/compare.py) $(ONLY)

bench-scale: .venv-full/ready
	$(FULL)/python benchmarks/scale.py $(ONLY)

bench-resume: .venv/ready
	$(BIN)/python benchmarks/resume.py '$(or $(BASE),HEAD)' 5000

bench-hangs: .venv-full/ready
	PYTHONPATH=tests $(FULL)/python benchmarks/time_to_fail.py

bench-verdict: .venv/ready
	$(BIN)/python benchmarks/verdict.py

# docs/performance.md says what DATA holds. `DECIDING=1` replays the half of the tasks that is for choosing constants.
bench-search: .venv/ready
	$(BIN)/python -m pip install -q onnxruntime
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/search '$(DATA)' $(if $(DECIDING),--deciding)

FRAMEWORKS := lightning accelerate transformers hydra-zen hydra-optuna-sweeper hydra-list-sweeper tensorboard tensorboardX wandb mlflow coverage
PEERS := hydra-joblib-launcher hydra-submitit-launcher torchrunx matplotlib
.venv-full/ready: EXTRA := 'hydra-core<1.4' python-etcd 'ray[default,tune,train]' $(FRAMEWORKS) $(PEERS)
.venv-hydra14/ready: EXTRA := 'hydra-core>=1.4.0rc1' 'hydra-optuna-sweeper>=1.4.0rc1'
.venv/ready: EXTRA := 'hydra-core<1.4'

%/ready: setup.py
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q '$(TORCH)'
	$*/bin/python -m pip install -q -e '.[dev]' $(EXTRA)
	touch $@
