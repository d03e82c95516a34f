"""The folder of a model with several optimizers: a checkpoint for each, and an index of them.

The index is replaced last, so the folder always holds the whole of one set.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import uuid
from pathlib import Path

from ..errors import ArgumentError, FileError

_INDEX = "optimizers.json"
_MANIFEST = "shardwise-manifest.json"
_MEMBER = f"optimizer-[0-9]*-{'[0-9a-f]' * 32}"


def _has(root: Path, name: str) -> bool:
    """A listing, since a network file system may remember a look-up that has failed."""
    return root.is_dir() and name in os.listdir(root)


def members(root: Path) -> list[str] | None:
    """The names of the set's folders, or None if it is no set."""
    if not _has(root, _INDEX):
        return None
    try:
        return [Path(name).name for name in json.loads((root / _INDEX).read_bytes())["folders"]]
    except (ValueError, LookupError, TypeError) as error:
        raise FileError(f"{root / _INDEX}: it is damaged: {error!r}") from None


def refuse_set(root: Path) -> None:
    """A load would go on finding it, and not a single checkpoint that was saved beside it."""
    if _has(root, _INDEX):
        raise ArgumentError(f"{root} has a checkpoint of several optimizers: save elsewhere")


class NewSet(contextlib.ExitStack):
    """Rank 0's part of a save. Until it is closed it keeps other saves out of the folder."""

    def begin(self, root: Path, count: int) -> list[str]:
        if _has(root, _MANIFEST) and not _has(root, _INDEX):
            raise ArgumentError(f"{root} has a checkpoint of one optimizer: save elsewhere")
        root.mkdir(parents=True, exist_ok=True)
        self._root = root
        token = uuid.uuid4().hex
        self._names = [f"optimizer-{number}-{token}" for number in range(count)]
        self._is_locked = self._lock(root / "optimizers.lock")
        self._replaced: list[str] = []
        self._remove_strays([])  # The disk may need their room.
        self.callback(lambda: self._remove_strays(self._names + self._replaced))
        return self._names

    def _lock(self, path: Path) -> bool:
        """False where the file system has no locks."""
        path.touch()
        file = self.enter_context(path.open("wb"))
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
            # Each holder removes the file, so it may be gone by now.
            is_taken = not path.exists() or not os.path.samestat(
                os.fstat(file.fileno()), path.stat()
            )
        except OSError as error:
            is_locked, is_taken = False, error.errno in (errno.EAGAIN, errno.EACCES)
        if is_taken:
            raise FileError(f"{self._root}: another save is writing to it")
        self.callback(path.unlink, missing_ok=True)
        return is_locked

    def _remove_strays(self, known: list[str]) -> None:
        """Without a lock, a folder that is not `known` may be of a save that is running."""
        try:
            kept = members(self._root) or []
        except FileError:
            return
        for folder in self._root.glob(_MEMBER):
            if folder.name not in kept and (self._is_locked or folder.name in known):
                shutil.rmtree(folder, ignore_errors=True)

    def commit(self) -> None:
        draft = self._root / self._names[0] / f"{_INDEX}.draft"
        with draft.open("w") as file:
            json.dump({"folders": self._names}, file)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileError):
            self._replaced = members(self._root) or []
        draft.replace(self._root / _INDEX)
        descriptor = os.open(self._root, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)
        self.close()
