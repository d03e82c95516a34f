# The front door. Each target installs what it lacks, then drives CMake.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
# ON fails if it is not found, AUTO then builds without it and says so, OFF does not look.
CUDA ?= AUTO
MPI ?= AUTO
RANKS ?= 2
STAGE ?= 2
PRECISION ?= fp32
FUZZ_SECONDS ?= 60
ROUNDS ?= 200
SEED ?= 1

BIN := $(BUILD)/bin
# Taken as they were typed and passed by the environment, so that any path is safe.
override TEXT := $(value TEXT)
override PREFIX := $(value PREFIX)
override CHECKPOINTS := $(value CHECKPOINTS)
export TEXT PREFIX CHECKPOINTS
# tools/python-env leaves each module to be compiled by its first import, which must keep the result.
unexport PYTHONDONTWRITEBYTECODE

# $(call configure,OPTIONS). What an earlier target switched on stays on.
configure = ccache=$$(command -v ccache); \
	cmake -S . -B $(BUILD) -G Ninja -DSHARDWISE_CUDA=$(CUDA) -DSHARDWISE_MPI=$(MPI) \
	-DCMAKE_CXX_COMPILER_LAUNCHER=$$ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=$$ccache $(1) $(CMAKE_FLAGS)
with_python = -DSHARDWISE_PYTHON=ON -DPython_EXECUTABLE="$$(realpath $(BUILD))/venv/bin/python"
build = cmake --build $(BUILD) -j $(JOBS) $(if $(1),--target $(1))

.PHONY: all demo test test-slow test-pip sanitize soak lint format bench gpu-kit fuzz install clean
.NOTPARALLEL:

all:
	@tools/setup build
	@$(call configure,)
	@$(call build,shardwise_cli)

demo:
	@tools/setup build examples
	@$(call configure,-DSHARDWISE_EXAMPLES=ON)
	@$(call build,shardwise_cli train_lm)
	@$(BIN)/shardwise run -n $(RANKS) -- $(BIN)/train_lm --stage $(STAGE) \
		--precision $(PRECISION) $${CHECKPOINTS:+--checkpoints "$$CHECKPOINTS"} $${TEXT:+"$$TEXT"}

test test-slow:
	@tools/setup build examples tests python $(if $(filter OFF,$(MPI)),,mpi)
	@tools/python-env $(BUILD)/venv
	@$(call configure,-DSHARDWISE_TESTS=ON $(with_python))
	@$(call build,)
	@tools/run-tests $(BUILD) $(JOBS) $(if $(filter test,$@),-LE,-L) slow

test-pip:
	@tools/setup build python
	@tools/python-env $(BUILD)/venv
	@tests/python/pip_test.sh $(BUILD)/venv

sanitize:
	@tools/setup build examples tests clang
	@tools/sanitize $(BUILD) $(JOBS) $(SANITIZERS)

soak:
	@tools/setup build examples tests
	@$(call configure,-DSHARDWISE_TESTS=ON)
	@$(call build,spawn_tests)
	@ROUNDS=$(ROUNDS) SEED=$(SEED) $(BIN)/spawn_tests --gtest_filter='Soak.*'

lint:
	@tools/setup build examples tests mpi bench lint python
	@tools/python-env $(BUILD)/venv
	@$(call configure,-DSHARDWISE_TESTS=ON -DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_WERROR=ON $(with_python))
	@$(call build,)
	@$(call configure,-DSHARDWISE_TESTS=ON -DSHARDWISE_BENCHMARKS=ON $(with_python) -B $(BUILD)/apart \
		-DSHARDWISE_UNITY=OFF -DCMAKE_EXPORT_COMPILE_COMMANDS=ON) >/dev/null
	@tools/lint $(BUILD) $(JOBS)

format:
	@tools/setup lint python
	@tools/python-env $(BUILD)/venv
	@tools/lint $(BUILD) --fix

bench:
	@tools/setup build mpi bench python
	@tools/python-env $(BUILD)/venv
	@$(BUILD)/venv/bin/pip install --quiet --disable-pip-version-check -r bench/requirements.txt
	@$(call configure,-DSHARDWISE_BENCHMARKS=ON $(with_python))
	@$(call build,host_benchmarks _core)
	@bench/run $(BUILD) $(PARTS)

gpu-kit:
	@tools/setup build examples tests bench
	@$(call configure,-DSHARDWISE_TESTS=ON -DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_CUDA=ON)
	@$(call build,gpu_kit_programs)
	@tools/gpu-kit/pack $(BIN) $(BUILD)/gpu-kit

fuzz:
	@tools/setup build examples clang
	@$(call configure,-DSHARDWISE_EXAMPLES=ON)
	@$(call build,shardwise_cli train_lm)
	@tools/fuzz $(BUILD) $(FUZZ_SECONDS)

install: all
	@cmake --install $(BUILD) --prefix "$$PREFIX"

clean:
	rm -rf $(BUILD)
