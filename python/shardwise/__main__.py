"""The `shardwise` command, which is a program inside the package."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin" / "shardwise"
    os.execv(program, ["shardwise", *sys.argv[1:]])


if __name__ == "__main__":
    main()
