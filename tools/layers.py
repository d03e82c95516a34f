"""Checks that each part of the library includes only the parts below it.

Usage: layers.py FILE...    Paths are relative to the root of the repository.
"""

import re
import sys
from pathlib import Path

CLIENTS = ("bench/", "cli/", "examples/", "include/", "python/")
# The command's launcher has deadlines too, and they keep an order with the library's. That header
# has only constants and inline functions.
SHARED_WITH_COMMAND = "core/timeouts.hpp"

# For the root and for two of its folders: their parts, from the top layer down. A part is a folder,
# or a header with its source file. Parts of one layer do not include each other. What is not listed
# is the base of its folder, and includes nothing that is listed.
LAYERS = {
    "": "api > checkpoint > sharding > launch > rpc > bootstrap > comm > net > samplers > kernels"
    " > core",
    "sharding/": "engine > io > optim > grads weights",
    "comm/": "uneven > call_group reads results split > communicator > multinode"
    " > mpi nccl p2p shm ucx > watchdog > host_transport > messages",
}


def place_of(path: str, folder: str) -> tuple[int, str]:
    """The depth of a file's layer in `folder`, and the name of its part, or "" in the base."""
    part = re.split(r"[/.]", path.removeprefix(folder))[0]
    layers = [layer.split() for layer in LAYERS[folder].split(">")]
    for depth, parts in enumerate(layers):
        if part in parts:
            return depth, part
    return len(layers), ""


def objection(path: str, header: str) -> str | None:
    """Why the file at `path` may not include `header`, or None if it may."""
    is_internal = "/" in header and place_of(header, "")[1] != ""
    if not is_internal or path.startswith("tests/"):
        return None
    if path.startswith("cli/") and header == SHARED_WITH_COMMAND:
        return None
    if path.startswith(CLIENTS):
        return "a client includes only the public headers"
    for folder in LAYERS:
        if not (path.startswith(folder) and header.startswith(folder)):
            continue
        own, other = place_of(path, folder), place_of(header, folder)
        if own != other and own[0] >= other[0]:
            return f"{folder}{other[1]} is not below it"
    return None


def main() -> int:
    status = 0
    for path in sys.argv[1:]:
        for header in re.findall(r'^#include "(.+)"', Path(path).read_text(), re.MULTILINE):
            if reason := objection(path, header):
                print(f"{path} includes {header}, but {reason}", file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
