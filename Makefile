PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint docs installs benchmarks gpu-check

demo: .venv/installed
	$(BIN)/fitlight predict --config fit_state.yaml
	@echo "TensorBoard is installed in .venv: $(BIN)/tensorboard --logdir lightning_logs"

# Each worker has one thread, unless a test asks for more. The processes that tests start share their bytecode.
test: .venv/installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env docs build/docs

# The main job, from a wheel and from a git URL, outside the checkout. Both see only what is committed.
installs: .venv/installed
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; bin=$$PWD/$(BIN); url=git+file://$$PWD; cd "$$work"; \
	"$$bin/pip" wheel -q --no-deps "$$url"; \
	for source in ./*.whl "$$url"; do \
		rm -rf site; "$$bin/pip" install -q --no-deps --target site "$$source"; export PYTHONPATH=site; \
		"$$bin/python" -c 'import fitlight; assert "/site/fitlight/" in fitlight.__file__'; \
		"$$bin/python" -m fitlight predict --config fit_state.yaml --data.n_series 20 --data.n_steps 10 --figures 1 \
			--trainer.enable_progress_bar false --output scores.h5 --overwrite; \
		"$$bin/python" -m fitlight show scores.h5 --top 1 --html report.html --overwrite; \
	done

benchmarks: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[benchmarks]'
	$(BIN)/python benchmarks/speed.py

gpu-check: .venv/installed
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("this torch sees no CUDA device")'
	$(BIN)/pytest -q tests/integration/test_cuda.py
	$(BIN)/python benchmarks/gpu.py

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
