PYTHON ?= python3
BIN := .venv/bin
# The stamps make each install happen once, and again when the dependencies change.
STAMP := .venv/installed
EXECUTE := TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m nbconvert --to notebook --execute \
	--ExecutePreprocessor.record_timing=False \
	--ExecutePreprocessor.extra_arguments=--IPKernelApp.capture_fd_output=False

.PHONY: run gpu test test-slow test-jax test-lowest test-wheel lint notebooks notebooks-check bench strength soak

run: $(STAMP)
	$(BIN)/python -m training.run $(ARGS)

# Adds CUDA, so that `make run` and the commands use an NVIDIA GPU.
gpu: $(STAMP)-gpu

test: $(STAMP)-test $(STAMP)-torch
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(STAMP)-test $(STAMP)-torch
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow $(ARGS)

test-jax: .venv-jax/installed
	KERAS_BACKEND=jax .venv-jax/bin/python -m pytest tests/on_jax tests/test_lag.py --basetemp=.venv-jax/results
	$(MAKE) test ARGS="-n 0 tests/test_from_jax.py"

# The tests, on the lowest version that pyproject.toml allows of each dependency.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

# A fresh install of the wheel, on the newest Python that is supported. ARGS=3.12 names another.
test-wheel:
	.ci/wheel $(ARGS)

lint: $(STAMP)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs them whole, and stores their outputs.
notebooks: $(STAMP)-notebooks
	$(EXECUTE) --inplace notebooks/*.ipynb

notebooks-check: $(STAMP)-notebooks
	NOTEBOOK_CHECK=1 TF_NUM_INTRAOP_THREADS=1 $(EXECUTE) --output-dir .venv/notebooks notebooks/*.ipynb

bench: $(STAMP)-peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

strength: $(STAMP)-peers
	$(BIN)/python -m benchmarks.strength $(ARGS)

soak: $(STAMP)
	$(BIN)/python -m tests.soak $(ARGS)

$(STAMP): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gbn-keras needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e .
	touch $@

# The hub extra, and the reference AutoAttack. One PyTorch, so that a CPU build is not traded for CUDA.
$(STAMP)-torch: $(STAMP)
	$(BIN)/python -m pip install --quiet torch==2.13.0 -e ".[hub]"
	$(BIN)/python -m pip install --quiet --no-deps pyautoattack
	touch $@

$(STAMP)-peers: $(STAMP)-foolbox $(STAMP)-torch
	$(BIN)/python -m pip install --quiet adversarial-robustness-toolbox
	touch $@

$(STAMP)-%: $(STAMP)
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@

# The library and gbn-train, on JAX and without TensorFlow.
.venv-jax/installed: pyproject.toml
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python -m pip install --quiet jax "keras>=3.16,<3.17" safetensors scipy tqdm pytest \
		filelock jinja2 pillow psutil pydantic tomli-w
	touch $@

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet uv
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --compile-bytecode \
		--resolution lowest-direct -e ".[test]"
	touch $@
