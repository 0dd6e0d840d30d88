# Each target builds the virtual environment that it needs. docs/contributing.md describes them.

PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN = $(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTEST_ARGS ?= -q
# One worker for each core. There are at most eight, since each loads torch and its tests start processes of their own.
PARALLEL ?= --numprocesses logical --maxprocesses 8 --dist worksteal
PYTEST = -m pytest $(PARALLEL) $(PYTEST_ARGS)

# Tests start many processes, and without cached bytecode each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint format test-peers test-integrations test-large test-large-quick test-browser test-clients test-xla bench clean
.PHONY: docs docs-serve test-pythons test-cuda test-gpu test-gpu-cuda test-gpu-core test-gpu-ranks bench-gpu

demo: .venv/demo.stamp
	.venv/bin/python examples/digits.py

test: .venv/test.stamp
	.venv/bin/python $(PYTEST)

test-quick: .venv/test.stamp
	.venv/$(BIN)/python $(PYTEST) -m "not slow"

# The oldest and the newest Python that we support. Both come from conda-forge, with its CPU build of torch.
CONDA ?= micromamba
test-pythons: .venv-python-3.10/ready .venv-python-3.14/ready
	.venv-python-3.10/bin/python $(PYTEST) -m "not slow"
	.venv-python-3.14/bin/python $(PYTEST) -m "not slow"

lint: .venv/test.stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The variable hides Material's notice about its successor.
docs docs-serve: export NO_MKDOCS_2_WARNING = 1
docs: .venv/docs.stamp
	.venv/bin/mkdocs build

docs-serve: .venv/docs.stamp
	.venv/bin/mkdocs serve

format: .venv/test.stamp
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .

test-peers: .venv-peers/peers.stamp .venv-peers/lightning-1.9
	FULMEN_LIGHTNING_19=$(CURDIR)/.venv-peers/lightning-1.9 .venv-peers/bin/python $(PYTEST) tests/peers

test-integrations: .venv-integrations/integrations.stamp
	.venv-integrations/bin/python $(PYTEST) tests/integrations

# DeepSpeed then compiles nothing when it is installed, and runs on the CPU.
test-large test-large-quick: export DS_ACCELERATOR = cpu
test-large test-large-quick: export DS_BUILD_OPS = 0
test-large: .venv-large/large.stamp
	.venv-large/bin/python $(PYTEST) tests/large

test-large-quick: .venv-large/large.stamp
	.venv-large/bin/python $(PYTEST) tests/large -m "not thorough"

# Needs `chromium` on the PATH.
test-browser: .venv-browser/browser.stamp
	.venv-browser/bin/python -m pytest tests/browser $(PYTEST_ARGS)

test-clients: .venv-clients/clients.stamp .venv-vision/vision.stamp .venv-clients-2.4/pinned.stamp
	FULMEN_CLIENTS_19=$(CURDIR)/.venv-clients/lightning-1.9 FULMEN_CLIENTS_VISION=$(CURDIR)/.venv-vision/bin/python \
		FULMEN_CLIENTS_24=$(CURDIR)/.venv-clients-2.4/bin/python .venv-clients/bin/python -m pytest tests/clients $(PYTEST_ARGS)

# torch_xla works with one torch only, which is also the oldest that we support, so the core tests run there too,
# without the slow ones unless OLDEST_TORCH_MARKS is set to nothing.
# The variables keep torch_xla on its CPU client and away from the cloud's metadata server.
CORE_TESTS = $(addprefix tests/,callbacks data fabric legacy loggers metrics profilers runtime storage trainer tuner)
OLDEST_TORCH_MARKS ?= not slow
test-xla: .venv-xla/xla.stamp
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python $(PYTEST) tests/xla
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python $(PYTEST) $(CORE_TESTS) -m "$(OLDEST_TORCH_MARKS)"

# With --cuda, a core test gets a CUDA device wherever it asks for the CPU. Each asks for one device or for two.
ON_ONE_GPU = tests/trainer/test_fit.py tests/trainer/checkpoints/test_exact_resume.py tests/fabric/test_fabric.py \
	tests/metrics/test_self_log.py
ON_TWO_GPUS = tests/runtime/test_trainer_strategies.py tests/runtime/test_sharding.py tests/command/test_doctor.py
FEWER_SEEDS = RESUME_SEEDS=6
test-cuda: .venv/test.stamp
	.venv/bin/python tests/cuda/simulator/simcuda.py
	SIMCUDA_DEVICES=2 PYTHONPATH=$(CURDIR)/tests/cuda/simulator $(FEWER_SEEDS) \
		.venv/bin/python $(PYTEST) --cuda tests/cuda $(ON_ONE_GPU) $(ON_TWO_GPUS)

# These install nothing and need no network. GPU_PYTHON has a CUDA build of torch: see docs/gpu.md.
GPU_PYTHON ?= python3
ON_GPU = PYTHONPATH=$(CURDIR)/src $(FEWER_SEEDS) timeout 590 $(GPU_PYTHON)
test-gpu: test-gpu-cuda test-gpu-core test-gpu-ranks

test-gpu-cuda:
	$(ON_GPU) -m pytest $(PYTEST_ARGS) --cuda tests/cuda

test-gpu-core:
	$(ON_GPU) -m pytest $(PYTEST_ARGS) --cuda $(ON_ONE_GPU)

test-gpu-ranks:
	$(ON_GPU) -m pytest $(PYTEST_ARGS) --cuda $(ON_TWO_GPUS)

bench-gpu:
	$(ON_GPU) benchmarks/gpu.py $(BENCH_ARGS)
	$(ON_GPU) benchmarks/compiling.py --device cuda

bench: .venv-bench/bench.stamp
	.venv-bench/bin/python benchmarks/compare.py $(BENCH_ARGS)
	.venv-bench/bin/python benchmarks/recipe.py
	.venv-bench/bin/python benchmarks/compiling.py
	.venv-bench/bin/python benchmarks/long_runs.py
	.venv-bench/bin/python benchmarks/language_model.py
	.venv-bench/bin/python benchmarks/memory.py
	.venv-bench/bin/python benchmarks/history.py
	.venv-bench/bin/python benchmarks/scaling.py

clean:
	rm -rf .venv .venv-* .mypy_cache .pytest_cache .ruff_cache .hypothesis build tests/cuda/simulator/build

# FOLDER/EXTRA.stamp: the environment in FOLDER holds fulmen with that extra.
%.stamp: pyproject.toml
	test -x $(@D)/$(BIN)/pip || $(PYTHON) -m venv $(@D)
	$(@D)/$(BIN)/pip install --quiet --disable-pip-version-check '$(TORCH)' --editable '.[$(*F)]'
	touch $@

.venv-python-%/ready: pyproject.toml
	test -x $(@D)/bin/pip || $(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels \
		--channel conda-forge python=$* pip 'pytorch-cpu>=2.9'
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable '.[test]'
	touch $@

# Lightning 1.9 has the same package names as 2.x, so it goes in a folder for PYTHONPATH.
.venv-peers/lightning-1.9: | .venv-peers/peers.stamp
	.venv-peers/bin/pip install --quiet --no-deps --target $@ pytorch-lightning==1.9.5 'setuptools<80'

.venv-clients/clients.stamp: pyproject.toml tests/clients/requirements.txt tests/clients/requirements-1.9.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet '$(TORCH)' --requirement tests/clients/requirements.txt --editable .
	$(@D)/bin/pip install --quiet --upgrade --no-deps --ignore-requires-python --target $(@D)/lightning-1.9 \
		--requirement tests/clients/requirements-1.9.txt
	touch $@

.venv-clients-2.4/pinned.stamp: pyproject.toml tests/clients/requirements-2.4.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet '$(TORCH)' --requirement tests/clients/requirements-2.4.txt --editable .
	touch $@

.venv-vision/vision.stamp: pyproject.toml tests/clients/requirements-vision.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement tests/clients/requirements-vision.txt --editable .
	touch $@

.venv-xla/xla.stamp: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check torch==2.9.0 torch-xla==2.9.0 --editable '.[test]'
	touch $@
