"""Hashes the files that a data set names, and says whether it reads from anywhere else."""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# These limits keep a restart quick. A file past the last two counts by its size and its time.
MOST_FILES = 10_000
_MOST_READ_FILES = 1_000
_MOST_READ_BYTES = 64 << 20
_MOST_NOTED_PATHS = 16
_ADDRESS = re.compile(r"\w+://\S+")
_COMMIT_ON_THE_HUB = re.compile(r"hf://[^@]+@[0-9a-f]{40}")
_SYSTEM = (sysconfig.get_path("stdlib") + "/", "/proc/", "/sys/", "/etc/", "<frozen")
# These may be anywhere, as after an editable install.
_LIBRARIES = (
    *("accelerate", "datasets", "fsspec", "numpy", "pandas", "peft", "pyarrow", "torch"),
    *("torchvision", "transformers", "trl"),
)
_DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python, to a package or to the system, and not to the program."""
    loaded = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = (*_SYSTEM, *(os.path.dirname(each) + "/" for each in loaded if each))
    return file.startswith(folders) or file in _DEVICES or "-packages/" in file


def is_channel(path: str) -> bool:
    """Whether it is a pipe, a socket or a device, which gives its bytes only once."""
    is_stored = os.path.isfile(path) or os.path.isdir(path)
    return os.path.exists(path) and not is_stored and path not in _DEVICES


class MemoryMap(NamedTuple):
    addresses: range
    mode: str
    offset: int
    file: str


def memory_maps() -> Iterator[MemoryMap]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, mode, offset, _, _, *name = map(os.fsdecode, line.split(maxsplit=5))
        addresses = range(*(int(each, 16) for each in span.split("-")))
        yield MemoryMap(addresses, mode, int(offset, 16), "".join(name))


class MappedFiles:
    """The files that this process has mapped, and of which it cannot have changed a copy."""

    def __init__(self) -> None:
        maps = (each for each in memory_maps() if each.mode in ("r--s", "rw-s", "r--p"))
        self._maps = [each for each in maps if os.path.isfile(each.file)]

    def at(self, address: int) -> tuple[str, int] | None:
        """Returns the file and the offset that an address shows, if any."""
        after = bisect.bisect(self._maps, address, key=lambda each: each.addresses.start)
        if after == 0 or address not in (found := self._maps[after - 1]).addresses:
            return None
        return found.file, found.offset + address - found.addresses.start


@dataclasses.dataclass
class Accesses:
    """What Python code has opened, or was about to, while a data set was read."""

    read: list[str] = dataclasses.field(default_factory=list)
    written: list[str] = dataclasses.field(default_factory=list)
    has_connected: bool = False


def _is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def _kind_of(path: str) -> str:
    """Returns a file's suffix, or else its path. A data set that reads one shard reads them all."""
    return path if os.path.isdir(path) else Path(path).suffix or path


def _files_in(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for parent, folders, names in os.walk(path):
        folders[:] = sorted({*folders} - {"__pycache__"})
        yield from filter(os.path.isfile, (os.path.join(parent, each) for each in sorted(names)))


def _hash_of(files: Iterable[str]) -> tuple[str, str]:
    """Returns a hash of the files' sizes and bytes, and one of the times of those left unread."""
    contents, times, room = hashlib.sha256(), hashlib.sha256(), _MOST_READ_BYTES
    for number, file in enumerate(files):
        with contextlib.suppress(OSError):  # The hash then differs from one that has this file.
            status = os.stat(file)
            contents.update(repr((os.path.basename(file), status.st_size)).encode())
            if number < _MOST_READ_FILES and status.st_size <= room:
                room -= status.st_size
                contents.update(b"%d" % zlib.crc32(Path(file).read_bytes()))
            else:
                times.update(b"%d," % status.st_mtime_ns)
    return contents.hexdigest()[:16], times.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class FileHashes:
    """The hashes of a data set's files. One that it only names may as well be a log."""

    # The kinds of the files and folders that it was seen to read from, and the paths that it wrote.
    used: list[str]
    written: list[str]
    # A hash of the sizes and bytes of the used files, and one of all that is known besides.
    of_used: str
    of_rest: str
    # Where it gets samples from that these hashes do not cover, if anywhere.
    uncovered: str | None


class NamedFiles:
    """The files and folders among a data set's texts. A text may also be the start of a path."""

    def __init__(self, texts: set[str], held: set[str], output: str) -> None:
        self._held = set(map(os.path.abspath, held))
        self._paths: set[str] = set()
        self._uncovered: str | None = None
        self._is_on_the_hub = any(map(_COMMIT_ON_THE_HUB.match, texts))
        # A named folder that has the output folder in it. Training changes it, so it is not hashed.
        self._folder_of_output: str | None = None
        # Among many texts, the few that are not the names of samples tend to be the shortest.
        for text in sorted(texts, key=lambda each: (len(each), each))[:MOST_FILES]:
            self._add(text, os.path.abspath(output))
        if len(texts) > MOST_FILES and self._paths:
            self._uncovered = f"more than {MOST_FILES:,} files"

    def _add(self, text: str, output: str) -> None:
        if _ADDRESS.fullmatch(text) and not _COMMIT_ON_THE_HUB.match(text):
            self._uncovered = f"an address that starts with {text.partition('/')[0]}"
        found = next(filter(os.path.exists, (text, os.path.dirname(text))), None)
        if found is None or is_installed((path := os.path.abspath(found)) + "/"):
            return
        if is_channel(path):
            self._uncovered = path
        elif not _is_inside(output, path):
            self._paths.add(path)
        elif path != output and len(text) > 1:  # A lone dot or slash is a separator.
            self._folder_of_output = path

    @property
    def names_a_source(self) -> bool:
        return bool(self._paths) or self._is_on_the_hub

    def _source_of(self, file: str) -> str | None:
        return next(
            (each for each in map(str, (file, *Path(file).parents)) if each in self._paths), None
        )

    def hashes_after(self, accesses: Accesses) -> FileHashes:
        """Hashes the files, given what reading the data set has opened."""
        sources = {file: self._source_of(file) for file in sorted({*accesses.read})}
        used = sorted(set(map(_kind_of, {*self._held, *filter(None, sources.values())})))
        written = sorted({self._source_of(each) or each for each in accesses.written})
        hashes = self.hashes(used[:_MOST_NOTED_PATHS], written[:_MOST_NOTED_PATHS])
        unnamed = next((file for file, source in sources.items() if source is None), None)
        elsewhere = "a connection or a process" if accesses.has_connected else unnamed
        if self._is_on_the_hub:
            elsewhere = None
        return dataclasses.replace(hashes, uncovered=hashes.uncovered or elsewhere)

    def hashes(self, used: list[str], written: list[str]) -> FileHashes:
        """Hashes the files, given what an earlier reading has used and written."""
        paths = self._paths - {*written, *map(os.path.dirname, written)}
        used_paths = {each for each in paths if _kind_of(each) in used}
        groups = sorted(used_paths), sorted(paths - used_paths)
        used_files, other_files = (
            list(itertools.islice(itertools.chain.from_iterable(map(_files_in, each)), MOST_FILES))
            for each in groups
        )
        uncovered = self._uncovered
        if MOST_FILES in (len(used_files), len(other_files)):
            uncovered = f"more than {MOST_FILES:,} files"
        elif not used_files and not other_files:
            uncovered = uncovered or self._folder_of_output
        of_used, times = _hash_of(used_files)
        return FileHashes(used, written, of_used, times + "".join(_hash_of(other_files)), uncovered)
