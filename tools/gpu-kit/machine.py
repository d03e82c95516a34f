"""What the machine that the kit runs on has."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Machine:
    # What `shardwise info` prints.
    info: str

    @property
    def gpus(self) -> list[str]:
        return re.findall(r"GPU \d+: (.*)", self.info)

    @property
    def is_simulated(self) -> bool:
        return any(gpu.startswith("gpusim") for gpu in self.gpus)

    @property
    def has_nccl(self) -> bool:
        return "with NCCL" in self.info

    @property
    def has_peer_access(self) -> bool:
        return "has no peer access" not in self.info

    @property
    def torch_device(self) -> str:
        """The simulator cannot run PyTorch's kernels."""
        return "cuda" if self.gpus and not self.is_simulated else "cpu"

    def cuda_tool(self, name: str) -> str | None:
        """These need a real GPU."""
        path = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
        return shutil.which(name, path=path) if self.torch_device == "cuda" else None


def missing_packages(*names: str) -> list[str]:
    return [name for name in names if importlib.util.find_spec(name) is None]


def enter(kit: Path) -> Machine:
    """Sets the folder and the environment that all of the kit's commands run in."""
    os.chdir(kit)
    # NCCL is too large for the kit. It is the machine's own, or else that of PyTorch.
    wheels = [Path(folder, "nvidia/nccl/lib") for folder in sys.path]
    libraries = [
        kit / "bin",
        kit / "lib",
        os.environ.get("LD_LIBRARY_PATH"),
        *filter(Path.is_dir, wheels),
    ]
    modules = [kit / "python", kit / "bench/torch", os.environ.get("PYTHONPATH")]
    os.environ.pop("SHARDWISE_TRANSPORT", None)
    os.environ.update(
        LD_LIBRARY_PATH=os.pathsep.join(str(each) for each in libraries if each),
        PYTHONPATH=os.pathsep.join(str(each) for each in modules if each),
        PYTHONUNBUFFERED="1",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_DEBUG="WARN",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    info = subprocess.run(
        ["bin/shardwise", "info"], stdout=subprocess.PIPE, text=True, timeout=60, check=True
    )
    return Machine(info.stdout)
