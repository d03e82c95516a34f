"""Hashes the program's own source files."""

import contextlib
import inspect
import sys
import sysconfig
import zlib
from pathlib import Path

_INSTALLED = (sysconfig.get_path("stdlib") + "/", f"{Path(__file__).parents[1]}/")


def hash_modules() -> dict[str, int]:
    """Returns a checksum of each loaded module that is not part of Python or of a package."""
    checksums = {}
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would load it.
        file = inspect.getattr_static(module, "__file__", None)
        is_source = isinstance(file, str) and file.endswith(".py")
        if is_source and not (file.startswith(_INSTALLED) or "-packages/" in file):
            with contextlib.suppress(OSError):  # Libraries load modules from temporary files.
                checksums[name] = zlib.crc32(Path(file).read_bytes())
    checksums.pop("__mp_main__", None)  # That is `multiprocessing`'s second name for the script.
    return checksums
