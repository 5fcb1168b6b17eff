"""Compiled code on disk: private to the user, bounded, and never trusted unchecked."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

import attrs

from opreg._files import cache_folder

MAX_BYTES = 128 << 20
MAX_ENTRIES = 2000
_DIGEST_BYTES = 32


@attrs.frozen
class DiskCache:
    """A folder of opreg's cache. A key is text that says all that the code was compiled from."""

    _name: str
    _suffix: str

    def folder(self) -> Path | None:
        """Return None unless only this user may write there."""
        return cache_folder(self._name)

    def _path(self, home: Path, key: str) -> Path:
        return home / (hashlib.sha256(key.encode()).hexdigest()[:32] + self._suffix)

    def find(self, key: str) -> tuple[Path, bytes] | None:
        """Return the file and the code of an entry that is whole. A digest ends the file."""
        home = self.folder()
        if home is None:
            return None
        path = self._path(home, key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        code = content[:-_DIGEST_BYTES]
        if content[-_DIGEST_BYTES:] != _digest(key, code):  # Loading it could crash the process.
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return path, code

    def store(self, key: str, code: bytes) -> None:
        """Keep an entry if that is possible, and drop the least recently used beyond the bounds."""
        home = self.folder()
        if home is None:
            return
        with contextlib.suppress(OSError):
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                draft = Path(scratch, "draft")
                draft.write_bytes(code + _digest(key, code))
                draft.replace(self._path(home, key))
            self._trim(home)

    def _trim(self, home: Path) -> None:
        entries = []
        for path in home.glob(f"*{self._suffix}"):
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        total = 0
        for rank, (_, size, path) in enumerate(sorted(entries, reverse=True)):
            total += size
            if total > MAX_BYTES or rank >= MAX_ENTRIES:
                path.unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
