# The front door. Each target installs what it lacks, then drives CMake.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
# ON fails if it is not found, AUTO then builds without it and says so, OFF does not look.
CUDA ?= AUTO
MPI ?= AUTO
UCX ?= AUTO
RANKS ?= 2
STAGE ?= 2
PRECISION ?= fp32
DEVICE ?= host
FUZZ_SECONDS ?= 60
ROUNDS ?= 200
SEED ?= 1

BIN := $(BUILD)/bin
DEMO := train_lm$(if $(filter cuda,$(DEVICE)),_cuda)
# Taken as they were typed and passed by the environment, so that any path is safe.
override TEXT := $(value TEXT)
override PREFIX := $(value PREFIX)
override CHECKPOINTS := $(value CHECKPOINTS)
export TEXT PREFIX CHECKPOINTS
# tools/python-env leaves each module to be compiled by its first import, which must keep the result.
unexport PYTHONDONTWRITEBYTECODE

# $(call configure,OPTIONS). What an earlier target switched on stays on. Ninja and ccache are used
# if they are there.
configure = ccache=$$(command -v ccache); CMAKE_GENERATOR=$$(command -v ninja >/dev/null && echo Ninja) \
	cmake -S . -B $(BUILD) -DSHARDWISE_CUDA=$(CUDA) -DSHARDWISE_MPI=$(MPI) \
	-DSHARDWISE_UCX=$(UCX) -DSHARDWISE_ALL_GPUS=OFF \
	-DCMAKE_CXX_COMPILER_LAUNCHER=$$ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=$$ccache $(1) $(CMAKE_FLAGS)
ucx = $(if $(filter OFF,$(UCX)),,ucx)
with_python = -DSHARDWISE_PYTHON=ON -DPython_EXECUTABLE="$$(realpath $(BUILD))/venv/bin/python"
compat_arguments = $(BUILD)/compat $(JOBS) -DSHARDWISE_CUDA=$(CUDA) -DSHARDWISE_MPI=$(MPI) \
	-DSHARDWISE_UCX=$(UCX) $(CMAKE_FLAGS)
build = cmake --build $(BUILD) -j $(JOBS) $(if $(1),--target $(1))

.PHONY: all demo environments prebuild test test-slow test-pip test-compat sanitize soak lint format \
	docs bench gpu-kit fuzz install wheel clean
.NOTPARALLEL:

all:
	@tools/setup build $(ucx)
	@$(call configure,)
	@$(call build,shardwise_cli)

demo:
	$(if $(filter host cuda,$(DEVICE)),,$(error DEVICE must be host or cuda))
	@tools/setup build examples
	@$(call configure,-DSHARDWISE_EXAMPLES=ON $(if $(filter cuda,$(DEVICE)),-DSHARDWISE_CUDA=ON))
	@$(call build,shardwise_cli $(DEMO))
	@$(BIN)/shardwise run -n $(RANKS) -- $(BIN)/$(DEMO) --stage $(STAGE) \
		--precision $(PRECISION) $${CHECKPOINTS:+--checkpoints "$$CHECKPOINTS"} $${TEXT:+"$$TEXT"}

# Each install keeps only one core busy, so CI makes both at once. It also installs the system's
# packages for `prebuild`, which runs beside other targets.
environments:
	@tools/setup build examples tests bench python clang $(if $(filter OFF,$(MPI)),,mpi) $(ucx)
	@tools/python-env $(BUILD)/venv & first=$$!; tools/compat $(BUILD)/compat --install && wait $$first

# Builds what `sanitize` and `test-compat` run.
prebuild:
	@tools/sanitize --build $(BUILD) $(JOBS) $(SANITIZERS)
	@tools/compat --build $(compat_arguments)

test test-slow:
	@tools/setup build examples tests python $(if $(filter OFF,$(MPI)),,mpi) $(ucx)
	@tools/python-env $(BUILD)/venv
	@$(call configure,-DSHARDWISE_TESTS=ON $(with_python))
	@$(call build,)
	@tools/run-tests $(BUILD) $(JOBS) $(if $(filter test,$@),-LE,-L) slow

test-pip:
	@tools/setup build python
	@tools/python-env $(BUILD)/venv
	@tools/conda-env $(BUILD)/python3.12 python=3.12 pip
	@tools/conda-env $(BUILD)/python3.15 python=3.15
	@tests/python/pip_test.sh $(BUILD)/venv $(BUILD)/python3.12 $(BUILD)/python3.15 $(CUDA)

test-compat:
	@tools/setup build examples tests bench python $(if $(filter OFF,$(MPI)),,mpi) $(ucx)
	@tools/compat $(compat_arguments)

sanitize:
	@tools/setup build examples tests clang
	@tools/sanitize $(BUILD) $(JOBS) $(SANITIZERS)

soak:
	@tools/setup build examples tests
	@$(call configure,-DSHARDWISE_TESTS=ON)
	@$(call build,spawn_tests)
	@ROUNDS=$(ROUNDS) SEED=$(SEED) $(BIN)/spawn_tests --gtest_filter='Soak.*'

lint:
	@tools/setup build examples tests mpi ucx bench lint python
	@tools/python-env $(BUILD)/venv
	@$(call configure,-DSHARDWISE_TESTS=ON -DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_WERROR=ON $(with_python) \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON)
	@$(call build,)
	@$(call configure,-DSHARDWISE_TESTS=ON -DSHARDWISE_BENCHMARKS=ON $(with_python) -B $(BUILD)/apart \
		-DSHARDWISE_UNITY=OFF -DCMAKE_EXPORT_COMPILE_COMMANDS=ON) >/dev/null
	@tools/lint $(BUILD) $(JOBS)

format:
	@tools/setup lint python
	@tools/python-env $(BUILD)/venv
	@tools/lint $(BUILD) --fix

docs:
	@tools/setup build python docs
	@tools/python-env $(BUILD)/venv
	@$(call configure,$(with_python))
	@$(call build,core_stub)
	@tools/docs $(BUILD)

bench:
	@tools/setup build mpi ucx bench python
	@tools/python-env $(BUILD)/venv
	@$(BUILD)/venv/bin/pip install --quiet --disable-pip-version-check -r bench/requirements.txt
	@$(call configure,-DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_EXAMPLES=ON $(with_python))
	@$(call build,host_benchmarks train_lm _core)
	@bench/run $(BUILD) $(PARTS)

# Its Python package is built for the stable ABI, in a folder of its own.
gpu-kit:
	@tools/setup build examples tests bench
	@tools/conda-env $(BUILD)/python3.12 python=3.12 pip
	@$(BUILD)/python3.12/bin/pip install --quiet $$(grep -E '^(cloudpickle|nanobind)' tools/requirements.txt)
	@$(call configure,-B $(BUILD)/kit -DSHARDWISE_TESTS=ON -DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_CUDA=ON \
		-DSHARDWISE_PYTHON=ON -DPython_EXECUTABLE="$$(realpath $(BUILD))/python3.12/bin/python")
	@cmake --build $(BUILD)/kit -j $(JOBS) --target gpu_kit_programs
	@tools/gpu-kit/pack $(BUILD)/kit $(BUILD)/gpu-kit $(BUILD)/python3.12/bin/python

fuzz:
	@tools/setup build clang
	@tools/fuzz $(BUILD) $(FUZZ_SECONDS)

install:
	@tools/setup build $(ucx)
	@$(call configure,-DSHARDWISE_ALL_GPUS=ON)
	@$(call build,shardwise_cli shardwise_static)
	@cmake --install $(BUILD) --prefix "$$PREFIX"

wheel:
	@tools/setup build python $(ucx)
	@CMAKE_ARGS="-DSHARDWISE_CUDA=$(CUDA) -DSHARDWISE_MPI=$(MPI) -DSHARDWISE_UCX=$(UCX) $(CMAKE_FLAGS)" \
		tools/wheel $(BUILD)/wheel .

clean:
	rm -rf $(BUILD)
