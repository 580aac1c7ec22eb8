# make run      build, then check and time a forward and backward pass on the best device here
# make dist     a manylinux wheel for NVIDIA and AMD GPUs, and a source distribution, in dist/
# make test     every linter and test; each of CHECKS is a target too
# make test-gpu conformance, the sanitizers and the frameworks' tests on an NVIDIA GPU; or one of GPU_CHECKS
# make test-oldest  the Python tests on the oldest PyTorch, JAX and transformers that pyproject.toml allows
# make test-amd the AMD tests at greater length, with kernels for all five architectures
# make test-engines  the plug-ins under the real vLLM and SGLang, which take 20 GB; or test-vllm, test-sglang
# make bench    measure speed and memory, and rewrite the docs' tables and plots
# make sweep    compare every transformers family with eager attention
# make format   rewrite the sources in the project's style
# make support  rewrite docs/support.md from the back ends' answers
#
# They set themselves up: Python's tools go in .venv, and builds in build/. See docs/building.md.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_GENERATOR := Ninja
# pip compiles nothing here, so Python must keep the bytecode of what the tests import.
unexport PYTHONDONTWRITEBYTECODE
# Ninja would try to join make's pool of jobs, and complain that it cannot.
unexport MAKEFLAGS

CHECKS := test-cpp test-python test-sanitized test-arm lint-cpp lint-hopper lint-python lint-format
GPU_CHECKS := test-gpu-conformance test-gpu-large test-gpu-memory test-gpu-races test-gpu-python
ENGINES := test-vllm test-sglang
RUN_PACKAGES := g++ python3-dev
AMD_PACKAGES := clang-22 libamdhip64-dev lld-22 llvm-22 zlib1g-dev
TEST_PACKAGES := $(RUN_PACKAGES) $(AMD_PACKAGES) g++-aarch64-linux-gnu googletest libgtest-dev pkg-config qemu-user

BUILD_TOOLS := $(VENV)/build.installed
DIST_TOOLS := $(VENV)/dist.installed
TEST_TOOLS := $(VENV)/test.installed
NATIVE_SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.[ch]' '*.[ch]pp' '*.cu' '*.cuh' '*.hip')
CTEST := ctest --output-on-failure --no-tests=error --timeout 1200
PIP := $(VENV)/bin/python -m pip --quiet
# The wheel and the C++ tests share this build, so that the kernels are compiled once.
IN_RELEASE_BUILD := --no-deps --no-build-isolation --config-settings=build-dir=build/release
# The second and third builds have only the cpu back end, and show that it needs no GPU toolchain.
CPU_ONLY := -DREGARD_TESTS=ON -DREGARD_CPU=ON $(foreach switch,TILE_CUDA TILE_HIP HOPPER CUDNN,-DREGARD_$(switch)=OFF) \
  -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON -Wno-unused-cli --log-level=WARNING
# The library expects one of its calls to CUDA to fail.
SANITIZE := compute-sanitizer --target-processes all --error-exitcode 1 --report-api-errors no
ONCE := --repeats 1 --jobs 1 --timeout 100
DIST_SETTINGS := CPU=ON TILE_CUDA=ON HOPPER=ON TILE_HIP=ON BUNDLE_OPENMP=ON CUDA_ARCHITECTURES=80;90;100;120 \
  HIP_ARCHITECTURES=gfx942;gfx1100
# The last option makes each check a call, which compiles a third faster.
SANITIZERS := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
  --param=asan-instrumentation-with-call-threshold=0

.PHONY: run dist test test-gpu test-oldest test-amd test-engines bench sweep tune-hopper format support clean installed run-packages test-packages wheel arm-build gpu-tools $(CHECKS) $(GPU_CHECKS) $(ENGINES)

run: installed
	$(VENV)/bin/regard info
	$(VENV)/bin/regard bench

dist: test-packages $(DIST_TOOLS)
	rm -rf dist build/unrepaired
	python -m build --no-isolation --sdist
	python -m build --no-isolation --wheel --outdir build/unrepaired -Cbuild-dir=build/dist \
	  $(foreach setting,$(DIST_SETTINGS),'-Ccmake.define.REGARD_$(setting)')
	auditwheel repair --wheel-dir dist build/unrepaired/*.whl

# Checks run side by side, where threads that spin would starve each other.
test: test-packages
	OMP_WAIT_POLICY=passive $(MAKE) --jobs=2 --keep-going --output-sync=target --no-print-directory $(CHECKS)

bench: installed $(TEST_TOOLS)
	python -m bench

sweep: installed $(TEST_TOOLS)
	python tests/python/sweep.py

# Leaves the candidates installed in .venv, until the next `make run`.
tune-hopper: run-packages $(TEST_TOOLS)
	$(PIP) install --no-deps --no-build-isolation --force-reinstall --config-settings=build-dir=build/tuning . \
	  --config-settings=cmake.define.REGARD_HOPPER_TUNING=ON
	python tools/hopper_spills.py build/tuning
	python -m bench.tune_hopper

format: $(TEST_TOOLS)
	clang-format -i $(NATIVE_SOURCES)
	ruff format

support: wheel
	build/release/tests/support/support_table >docs/support.md

clean:
	rm -rf build dist

# ---- Set-up ----

run-packages:
	@tools/ensure-packages.sh $(RUN_PACKAGES)

test-packages:
	@tools/ensure-packages.sh $(TEST_PACKAGES)

$(BUILD_TOOLS): requirements/build.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --requirement $<
	@touch $@

$(DIST_TOOLS): requirements/dist.txt $(BUILD_TOOLS)
	$(PIP) install --requirement $<
	@touch $@

$(TEST_TOOLS): requirements/test.txt $(BUILD_TOOLS)
	$(PIP) install --no-compile --requirement $<
	@touch $@

# Each of these pins its own PyTorch.
build/venvs/%/installed: requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip --quiet install --no-compile --only-binary :all: --requirement $<
	@touch $@

# ---- Builds ----

installed: run-packages $(BUILD_TOOLS)
	@echo "Building Regard. With CUDA, the first build takes some minutes."
	$(PIP) install $(IN_RELEASE_BUILD) $(foreach switch,TESTS CUDNN,--config-settings=cmake.define.REGARD_$(switch)=OFF) \
	  --force-reinstall .

wheel: test-packages $(BUILD_TOOLS)
	rm -rf build/wheel
	$(PIP) wheel $(IN_RELEASE_BUILD) --wheel-dir build/wheel . \
	  $(foreach switch,TESTS HIP_TESTS,--config-settings=cmake.define.REGARD_$(switch)=ON) \
	  --config-settings=cmake.define.REGARD_CUDNN=AUTO

arm-build: test-packages $(BUILD_TOOLS)
	cmake -B build/arm $(CPU_ONLY) --toolchain cmake/aarch64-qemu.cmake
	cmake --build build/arm --target arm_tests -- --quiet

# ---- Checks ----

test-cpp: wheel
	$(CTEST) --test-dir build/release

test-python: wheel $(TEST_TOOLS)
	$(PIP) install --no-deps --force-reinstall build/wheel/*.whl
	python -m pytest --quiet

test-sanitized: test-packages $(BUILD_TOOLS)
	cmake -B build/sanitized $(CPU_ONLY) -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(SANITIZERS)"
	cmake --build build/sanitized --target sanitized_tests -- --quiet
	$(CTEST) --test-dir build/sanitized --label-regex sanitized

test-arm: arm-build
	$(CTEST) --test-dir build/arm --label-regex arm

test-gpu: $(GPU_CHECKS)

gpu-tools: installed $(TEST_TOOLS)
	$(PIP) install --constraint requirements/test.txt 'jax[cuda13]'

test-gpu-conformance: gpu-tools
	regard check

test-gpu-large: gpu-tools
	regard check --large --backend auto

test-gpu-memory: gpu-tools
	$(SANITIZE) --tool memcheck regard check --backend auto --quick --jobs 1 --timeout 100
	$(SANITIZE) --tool memcheck regard check --backend auto --only '^(step/|cache/latent)' $(ONCE)

test-gpu-races: gpu-tools
	$(SANITIZE) --tool racecheck regard check --backend auto --backend tile: \
	  --only '^(step/(mixed|short-decodes|long-cache) bf16 d64|cache/latent-step)' $(ONCE)
	$(SANITIZE) --tool racecheck regard check --backend auto --only '^plain/whole-tiles .* d256' $(ONCE)

test-gpu-python: gpu-tools
	python -m pytest --quiet -k cuda --require-gpu

test-amd: test-packages $(BUILD_TOOLS)
	cmake -B build/amd --log-level=WARNING $(foreach switch,TESTS HIP_TESTS TILE_HIP,-DREGARD_$(switch)=ON) \
	  $(foreach switch,CPU TILE_CUDA HOPPER CUDNN,-DREGARD_$(switch)=OFF)
	cmake --build build/amd --target hip_tests
	$(CTEST) --test-dir build/amd --tests-regex '^hip_'

# test_package.py builds with .venv's tools.
test-oldest: build/venvs/oldest/installed wheel
	$(<D)/bin/python -m pip --quiet install --no-deps --force-reinstall build/wheel/*.whl
	$(<D)/bin/python -m pytest --quiet --ignore tests/python/test_package.py

test-engines: $(ENGINES)

$(ENGINES): test-%: build/venvs/%/installed wheel
	$(<D)/bin/python -m pip --quiet install --no-deps --force-reinstall build/wheel/*.whl
	$(<D)/bin/python -m pytest --quiet tests/engines/test_$*_*.py

lint-cpp: wheel arm-build $(TEST_TOOLS)
	python tools/tidy.py build/release build/arm

lint-hopper: wheel $(TEST_TOOLS)
	python tools/hopper_spills.py build/release

lint-python: $(TEST_TOOLS)
	ruff check
	mypy

lint-format: $(TEST_TOOLS)
	@clang-format --dry-run --Werror $(NATIVE_SOURCES)
	ruff format --check
