"""Keep compiled programs in a directory, for later processes. Nothing that happens to it can fail or mislead a call.

An entry is written under another name and then renamed, so a reader sees all of it or none. It opens with a checksum
of its key and its contents. Since the contents are run, only a file that no other user could have written is read.

Entries are spread over sixteen folders, each with its share of the size limit, so a writer need list only one.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilewise.units import parse_bytes

DEFAULT_LIMIT_BYTES = 256 * 10**6

_FOLDERS = "0123456789abcdef"
_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.part)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096


class Entry(NamedTuple):
    used_at: float
    disk_bytes: int
    path: Path


class DiskCache(NamedTuple):
    directory: Path
    limit_bytes: int

    def read(self, key: bytes) -> bytes | None:
        path = self._path(key)
        try:
            self.check_private()
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if not _is_own(status) or not _is_sealed(status) or status.st_size > self._folder_bytes:
                    return None
                checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, contents):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return contents

    def write(self, key: bytes, contents: bytes) -> None:
        room_bytes = self._folder_bytes - _on_disk(_CHECKSUM_BYTES + len(contents))
        if room_bytes < 0:
            return
        path = self._path(key)
        part = path.with_name(f"{path.name}.{os.urandom(8).hex()}.part")
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            self.check_private()
            path.parent.mkdir(0o700, exist_ok=True)
            with open(part, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(_checksum(key, contents) + contents)
            part.replace(path)
            # Last, so that of several writers the last sees the entries of all.
            self._shrink(path, room_bytes)
        except OSError:
            pass
        finally:
            _remove(part)

    def entries(self) -> list[Entry]:
        """With the parts that killed writers have left. Files of other names are not tilewise's."""
        return [entry for folder in _FOLDERS for entry in _entries(self.directory / folder)]

    def clear(self) -> None:
        for entry in self.entries():
            entry.path.unlink(missing_ok=True)

    def check_private(self) -> None:
        """Close the directory to other users, or raise the `OSError` that says why it cannot be used."""
        status = self.directory.lstat()
        if not stat.S_ISDIR(status.st_mode) or not _is_own(status):
            raise PermissionError(f"{self.directory} is not a directory of this user's")
        if sys.platform != "win32" and status.st_mode & 0o077:
            self.directory.chmod(status.st_mode & 0o700)

    @property
    def _folder_bytes(self) -> int:
        return self.limit_bytes // len(_FOLDERS)

    def _path(self, key: bytes) -> Path:
        name = hashlib.sha256(key).hexdigest()
        return self.directory / name[0] / name

    def _shrink(self, newest: Path, room_bytes: int) -> None:
        """Keep, beside `newest`, the most recently used entries of its folder that fit."""
        for entry in sorted(_entries(newest.parent), reverse=True):
            if entry.path != newest:
                room_bytes -= entry.disk_bytes
                if room_bytes < 0:
                    _remove(entry.path)


def configured() -> DiskCache:
    """The cache that the environment asks for. A limit of zero turns it off."""
    limit_bytes = _limit_bytes(os.environ.get("TILEWISE_CACHE_SIZE", ""))
    if not (parent := os.environ.get("TILEWISE_CACHE_DIR", "").strip()):
        import platformdirs

        try:
            parent = platformdirs.user_cache_dir("tilewise", appauthor=False)
        except (KeyError, OSError, RuntimeError):
            parent = "~"
        if not Path(parent).is_absolute():  # This user has no home.
            limit_bytes = 0
    # The parent may be shared, or hold other things.
    name = "programs" if sys.platform == "win32" else f"programs-{os.geteuid()}"
    return DiskCache(Path(os.path.expanduser(parent), name), limit_bytes)  # noqa: PTH111  Path's own may raise.


def _limit_bytes(setting: str) -> int:
    if not (text := setting.strip("\"' ")):
        return DEFAULT_LIMIT_BYTES
    try:
        return 0 if re.fullmatch(r"0+\s*[A-Za-z]*", text) else parse_bytes(text)
    except ValueError as error:
        raise ValueError(f"TILEWISE_CACHE_SIZE={setting!r} in the environment: {error}") from None


def _checksum(key: bytes, contents: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key).digest() + contents).digest()


def _is_own(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def _is_sealed(status: os.stat_result) -> bool:
    return sys.platform == "win32" or not status.st_mode & 0o022


def _on_disk(size_bytes: int) -> int:
    return max(1, -(-size_bytes // _BLOCK_BYTES)) * _BLOCK_BYTES


def _entries(folder: Path) -> Iterator[Entry]:
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if _NAME.fullmatch(file.name):
                with contextlib.suppress(OSError):
                    status = file.stat(follow_symlinks=False)
                    yield Entry(status.st_mtime, _on_disk(status.st_size), Path(file.path))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
