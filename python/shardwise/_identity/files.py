"""Hashes the files that a data set names, and says whether it reads from anywhere else."""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

# These limits keep a restart quick. A file past the last two counts by its size and its time.
MOST_FILES = 10_000
_MOST_READ_FILES = 1_000
_MOST_READ_BYTES = 64 << 20
_MOST_NOTED_PATHS = 16
_ADDRESS = re.compile(r"\w+://\S+")
_COMMIT_ON_THE_HUB = re.compile(r"hf://[^@]+@[0-9a-f]{40}")
# A pattern for the names of files, such as *.bin, {}.bin or %d.bin. The group is their suffix.
_PATTERN = re.compile(r"[^/\s]*[*{%][^/\s]*(\.\w{1,8})")
# Modules, shared libraries, and what those read for themselves, such as time zones.
_SOFTWARE = re.compile(
    rf".*\.(py|pyc|so[.\d]*)$|/usr/lib|(/usr|{re.escape(sys.base_prefix)})/(lib|share)/"
)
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


def _is_channel(path: str) -> bool:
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
    """The files that have been opened, or were about to be, while a data set was read."""

    read: list[str] = dataclasses.field(default_factory=list)
    # Those that were opened for both reading and writing, as a database or a cache is.
    updated: list[str] = dataclasses.field(default_factory=list)
    written: list[str] = dataclasses.field(default_factory=list)
    # What else it was about to read from, such as a connection.
    elsewhere: str | None = None

    @classmethod
    def parse(cls, log: bytes) -> Self:
        """Reads the log of `_core.watch_system_calls`, and leaves out the files of software."""
        accesses = cls()
        lists = {"r": accesses.read, "u": accesses.updated, "w": accesses.written}
        for entry in map(os.fsdecode, sorted({*log.split(b"\0")[:-1]})):
            kind, text = entry[0], entry[1:]
            if kind == "e":
                accesses.elsewhere = text
            elif not is_installed(path := os.path.normpath(text)) and not _SOFTWARE.match(path):
                lists[kind].append(path)
        return accesses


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


def _first_files(paths: Iterable[str], left_out: Container[str]) -> list[str]:
    files = (file for path in sorted(paths) for file in _files_in(path) if file not in left_out)
    return list(itertools.islice(files, MOST_FILES))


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
    """The files and folders among a data set's texts.

    A text may also be the start of a path. If it is a pattern that fits nothing in those folders,
    the files with its suffix in the working folder are taken to be meant.
    """

    def __init__(self, texts: set[str], held: set[str], output: str) -> None:
        self._held = set(map(os.path.abspath, held))
        # For each text as a path, the file or folder that it names.
        self._named: dict[str, str] = {}
        self._uncovered: str | None = None
        self._is_on_the_hub = any(map(_COMMIT_ON_THE_HUB.match, texts))
        # A named folder that has the output folder in it. Training changes it, so it is not hashed.
        self._folder_of_output: str | None = None
        # Among many texts, the few that are not the names of samples tend to be the shortest.
        shortest = sorted(texts, key=lambda each: (len(each), each))[:MOST_FILES]
        for text in shortest:
            self._add(text, os.path.abspath(output))
        self._paths = {*self._named.values()}
        if len(texts) > MOST_FILES and self._paths:
            self._uncovered = f"more than {MOST_FILES:,} files"
        self._suffixes = {found[1] for found in map(_PATTERN.fullmatch, shortest) if found}

    def _add(self, text: str, output: str) -> None:
        if _ADDRESS.fullmatch(text) and not _COMMIT_ON_THE_HUB.match(text):
            self._uncovered = f"an address that starts with {text.partition('/')[0]}"
        found = next(filter(os.path.exists, (text, os.path.dirname(text))), None)
        if found is None or is_installed((path := os.path.abspath(found)) + "/"):
            return
        if _is_channel(path):
            self._uncovered = path
        elif not _is_inside(output, path):
            self._named[os.path.abspath(text)] = path
        elif path != output and len(text) > 1:  # A lone dot or slash is a separator.
            self._folder_of_output = path

    @functools.cached_property
    def _guessed(self) -> set[str]:
        """The files of the working folder that the patterns are taken to mean."""
        if not self._suffixes:
            return set()
        in_folders = _first_files(filter(os.path.isdir, self._paths), ())
        suffixes = self._suffixes - {os.path.splitext(each)[1] for each in in_folders} - {".py"}
        return {os.path.abspath(each) for each in os.listdir() if each.endswith((*suffixes,))}

    @property
    def names_a_source(self) -> bool:
        return bool(self._paths) or self._is_on_the_hub

    def _sources_of(self, files: Iterable[str]) -> dict[str, str | None]:
        """Returns the named file or folder that each file belongs to."""
        ancestors = {file: map(str, (file, *Path(file).parents)) for file in files}
        is_named = self._paths.__contains__
        return {file: next(filter(is_named, each), None) for file, each in ancestors.items()}

    def hashes_after(self, accesses: Accesses) -> FileHashes:
        """Hashes the files, given what reading the data set has opened."""
        read = self._sources_of(accesses.read)
        # What the data set itself changes may be a cache.
        changed = self._sources_of(accesses.updated + accesses.written)
        sources = {*self._held, *read.values()} - {*changed.values()}
        used = sorted(set(map(_kind_of, filter(None, sources))))
        hashes = self.hashes(used[:_MOST_NOTED_PATHS], accesses.written[:_MOST_NOTED_PATHS])
        unhashed = {file for file, source in (read | changed).items() if source is None}
        unhashed -= {*accesses.written, *self._guessed}
        unhashed |= read.keys() & accesses.written  # It takes them as from a queue.
        elsewhere = (
            None if self._is_on_the_hub else accesses.elsewhere or min(unhashed, default=None)
        )
        return dataclasses.replace(hashes, uncovered=hashes.uncovered or elsewhere)

    def hashes(self, used: list[str], written: list[str]) -> FileHashes:
        """Hashes the files, given what an earlier reading has used and written."""
        paths = {path for text, path in self._named.items() if text not in written}
        used_paths = {each for each in paths if _kind_of(each) in used}
        used_files = _first_files(used_paths, written)
        other_files = _first_files((paths | self._guessed) - used_paths, written)
        uncovered = self._uncovered
        if MOST_FILES in (len(used_files), len(other_files)):
            uncovered = f"more than {MOST_FILES:,} files"
        elif not used_files and not other_files:
            uncovered = uncovered or self._folder_of_output
        of_used, times = _hash_of(used_files)
        return FileHashes(used, written, of_used, times + "".join(_hash_of(other_files)), uncovered)
