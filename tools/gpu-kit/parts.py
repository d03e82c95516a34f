"""The suites of the kit's three parts. The most telling come first in each."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from jobs import Job, Suite
from machine import Machine, missing_packages

# One test of a suite may take this long. It has to start CUDA in each of its ranks.
TEST_SECONDS = 60
BENCHMARK_SECONDS = 150
# These need more of Hugging Face's libraries, and so are a suite of their own.
TRAINER_FILES = ("test_pretrained", "test_trainer")
# These need namespaces, a GPU for each rank, or as long as a whole suite.
LEFT_OUT = "CutLink.*:Launchers.*:AnyModel.*:*RepeatsBitForBit*:Traffic.*:Simulated*"


def transport_env(machine: Machine, transport: str) -> dict[str, str]:
    """Ranks share the GPUs if there are too few, and all take one if p2p cannot join them."""
    gpus = len(machine.gpus) if transport == "nccl" or machine.has_peer_access else 1
    return {"SHARDWISE_TRANSPORT": transport, "TEST_GPUS": str(gpus)}


def lacking(machine: Machine, transport: str) -> str:
    if not machine.gpus:
        return "a GPU"
    return "NCCL" if transport == "nccl" and not machine.has_nccl else ""


def cpp_suite(
    machine: Machine,
    name: str,
    weight: float,
    program: str,
    tests: str = "*/cuda",
    transport: str = "p2p",
    prefix: tuple[str, ...] = (),
) -> Suite:
    """Each test is a process of its own, so that one which hangs loses only itself."""
    if lacks := lacking(machine, transport):
        return Suite(name, [], weight, lacks=lacks)
    path = f"bin/{program}_tests"
    wanted, _, unwanted = tests.partition("-")
    listing = [path, "--gtest_list_tests", f"--gtest_filter={wanted}-{LEFT_OUT}:{unwanted}"]
    jobs, group = [], ""
    for line in subprocess.check_output(listing, text=True).splitlines():
        if re.fullmatch(r"\S+\.", line):
            group = line
        elif line.startswith("  "):
            test = group + line.split()[0]
            command = [*prefix, path, f"--gtest_filter={test}"]
            jobs.append(Job(test, command, TEST_SECONDS, transport_env(machine, transport)))
    return Suite(name, jobs, weight)


def sanitized_suite(machine: Machine, tool: str, weight: float, program: str, tests: str) -> Suite:
    name = f"{tool} of {program} tests"
    sanitizer = machine.cuda_tool("compute-sanitizer")
    if sanitizer is None:
        return Suite(name, [], weight, lacks="compute-sanitizer and a real GPU")
    options = ("--target-processes", "all", "--error-exitcode", "1", "--report-api-errors", "no")
    prefix = (sanitizer, "--tool", tool, *options)
    return cpp_suite(machine, name, weight, program, tests, prefix=prefix)


def python_env(machine: Machine) -> dict[str, str]:
    # PyTorch must not load the simulator in place of the CUDA runtime.
    return {"TEST_DEVICE": machine.torch_device} | (
        {"LD_PRELOAD": ""} if machine.is_simulated else {}
    )


def pytorch_suite(
    machine: Machine, name: str, weight: float, transport: str, *, has_trainers: bool = False
) -> Suite:
    """Importing PyTorch takes seconds, so a file's tests share a process."""
    more = ("accelerate", "peft", "trl") if has_trainers else ()
    if missing := missing_packages("torch", "transformers", "lightning", "safetensors", *more):
        return Suite(name, [], weight, lacks=", ".join(missing))
    env = python_env(machine)
    if machine.torch_device == "cuda":
        if lacks := lacking(machine, transport):
            return Suite(name, [], weight, lacks=lacks)
        env["SHARDWISE_TRANSPORT"] = transport
    elif transport == "nccl":
        return Suite(name, [], weight, lacks="a real GPU")
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-m", "any_device", f"--timeout={TEST_SECONDS}"]
    files = sorted(Path("tests/python").glob("test_*.py"), key=lambda path: -path.stat().st_size)
    jobs = [
        Job(file.stem, [*pytest, str(file)], float("inf"), env, has_many_tests=True)
        for file in files
        if (file.stem in TRAINER_FILES) == has_trainers and b"ANY_DEVICE" in file.read_bytes()
    ]
    return Suite(name, jobs, weight)


def demo_suite(machine: Machine, weight: float, transport: str) -> Suite:
    name = f"the demo over {transport}"
    if lacks := lacking(machine, transport):
        return Suite(name, [], weight, lacks=lacks)
    command = ["bash", "tests/gpu/demo_test.sh", "bin", "5", "4", transport]
    return Suite(name, [Job("demo", command, TEST_SECONDS, {"HOST_LOSSES": "host-losses"})], weight)


def benchmark(machine: Machine, name: str, weight: float, *command: str, lacks: str = "") -> Suite:
    if lacks:
        return Suite(name, [], weight, lacks=lacks)
    size = ["tiny"] if machine.torch_device == "cpu" else []
    env = python_env(machine) if command[0] == sys.executable else {}
    job = Job("benchmark", [*command, *size], BENCHMARK_SECONDS, env)
    return Suite(name, [job], weight)


def profile_suite(machine: Machine, weight: float) -> Suite:
    """For its log, which has the hardware's counters for each of the engine's kernels."""
    name = "profile of the engine's kernels"
    ncu = machine.cuda_tool("ncu")
    if ncu is None:
        return Suite(name, [], weight, lacks="ncu and a real GPU")
    options = ["--set", "detailed", "--clock-control", "none", "--filter-mode", "per-launch-config"]
    command = [ncu, *options, "--launch-count", "1", "bin/gpu_engine_bench", "profile"]
    return Suite(name, [Job("ncu", command, BENCHMARK_SECONDS)], weight)


def kernels_and_speed(machine: Machine) -> list[Suite]:
    no_gpu = "" if machine.gpus else "a GPU"
    no_torch = ", ".join(missing_packages("torch", "transformers"))
    has_peers = len(machine.gpus) > 1 and machine.has_nccl and machine.has_peer_access
    no_peers = "" if has_peers else "NCCL, and two GPUs with peer access"
    launcher = ("bin/shardwise", "run", "-n", str(len(machine.gpus)), "--")
    python = sys.executable
    return [
        cpp_suite(machine, "smoke test", 1, "engine", "*CountsATiedWeightOnce/cuda"),
        cpp_suite(machine, "kernel tests", 2, "kernel"),
        benchmark(machine, "the engine's launches", 1, "bin/gpu_engine_bench", lacks=no_gpu),
        benchmark(machine, "update", 1, python, "bench/gpu/torch_update.py", lacks=no_torch),
        benchmark(machine, "GPT-2 step", 3, python, "bench/gpu/torch_step.py", lacks=no_torch),
        benchmark(machine, "kernels on lists", 2, "bin/gpu_kernel_bench", lacks=no_gpu),
        benchmark(machine, "collectives", 1, *launcher, "bin/gpu_collective_bench", lacks=no_peers),
        profile_suite(machine, 1),
    ]


def pytorch_and_nccl(machine: Machine) -> list[Suite]:
    return [
        pytorch_suite(machine, "PyTorch", 8, "p2p"),
        pytorch_suite(machine, "Trainer and pretrained models", 5, "p2p", has_trainers=True),
        demo_suite(machine, 1, "p2p"),
        demo_suite(machine, 1, "nccl"),
        cpp_suite(
            machine, "NCCL's habits", 2, "gpu", "Nccl.*:Waiting.*:Graphs.*-*OverP2p*", "nccl"
        ),
        cpp_suite(
            machine, "failures over NCCL", 2, "comm", "Guarantees.*/cuda:LostRank.*/cuda", "nccl"
        ),
        cpp_suite(
            machine, "sums over NCCL", 1, "comm", "Reductions.*/cuda:Collectives.Take*/cuda", "nccl"
        ),
        pytorch_suite(machine, "PyTorch over NCCL", 5, "nccl"),
    ]


def cpp_and_sanitizers(machine: Machine) -> list[Suite]:
    return [
        cpp_suite(machine, "engine", 5, "engine"),
        cpp_suite(machine, "collectives", 4, "comm"),
        cpp_suite(machine, "graphs, waits and p2p", 2, "gpu", "*/cuda-Nccl.*"),
        cpp_suite(machine, "training", 2, "training"),
        sanitized_suite(machine, "memcheck", 1, "kernel", "*/cuda"),
        sanitized_suite(machine, "racecheck", 1, "kernel", "*Norm*/cuda"),
        sanitized_suite(machine, "memcheck", 1, "comm", "Windows.*/cuda:Collectives.Take*/cuda"),
    ]


PARTS: dict[int, Callable[[Machine], list[Suite]]] = {
    1: kernels_and_speed,
    2: pytorch_and_nccl,
    3: cpp_and_sanitizers,
}
