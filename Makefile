# Each target installs what it needs into $(VENV). Pass options on with ARGS: make test ARGS="-k conv"

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CONDA_CREATE = micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge

.PHONY: demo test test-torch arm64 intel-cpu rocm sweep lint conformance benchmark replay schemas clean
.NOTPARALLEL:

demo: $(VENV)/.with-cpu
	$(BIN)/python examples/demo.py

test: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses 2 $(ARGS)

# From then on `make test` runs these too. PyTorch's default build for Linux is several gigabytes: to avoid that,
# install its CPU build into $(VENV) first.
test-torch: $(VENV)/.with-test $(VENV)/.with-torch
	$(BIN)/pytest --numprocesses 2 tests/pytorch $(ARGS)

# From then on `make test` also runs the C runner on ARM, under qemu, with Debian's PoCL. It needs apt.
arm64: build/arm64

build/arm64:
	tests/runner/toolchains/arm64-root.sh $@

# From then on `make test` also runs half arithmetic and sub-groups, on Intel's CPU runtime. It needs micromamba.
intel-cpu: build/intel-cpu

build/intel-cpu:
	$(CONDA_CREATE) intel-opencl-rt=2026.2

# AMD's built-in functions, with which clang-19 builds kernels for AMD's GPUs. It needs micromamba.
rocm: build/rocm

build/rocm:
	$(CONDA_CREATE) --no-deps rocm-device-libs=6.4.3

# The test extra too, because mypy reads the types of the packages that the examples and benchmarks import.
lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 nncompiler

sweep: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses 2 -m sweep $(ARGS)

conformance: $(VENV)/.with-test
	$(BIN)/python -m tests.conformance $(ARGS)

benchmark: $(VENV)/.with-test
	$(BIN)/python -m benchmarks $(ARGS)

# How the generated kernels differ from those of a commit: make replay ARGS=main
replay: $(VENV)/.with-test
	$(BIN)/python -m tools.replay $(ARGS)

# After a change to schemas/caffe.proto. It needs protoc.
schemas:
	protoc --proto_path=schemas --descriptor_set_out=nncompiler/frontends/caffe/schema.binpb caffe.proto

clean:
	rm -rf $(VENV) build dist .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -prune -exec rm -rf {} +

# A change to pyproject.toml starts the environment afresh, so that a dropped dependency does not linger.
$(VENV)/.created: pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	touch $@

$(VENV)/.with-%: $(VENV)/.created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[cpu,$*]'
	touch $@
