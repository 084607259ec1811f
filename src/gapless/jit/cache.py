"""Compiled kernels on disk. Whatever goes wrong here costs a recompile and nothing else."""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("GAPLESS_CACHE"):
        return Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        return Path(os.path.expanduser(os.environ.get("LOCALAPPDATA") or "~"), "gapless", "Cache")
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default), "gapless")


def key_for(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def read(key: str) -> bytes | None:
    """The code stored under `key`, or None if it is missing or damaged."""
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    """Stores the code behind its checksum. Readers see the whole entry or none of it."""
    with contextlib.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def survey() -> tuple[int, bool]:
    """How many kernels are stored, and whether more can be."""
    try:
        entries = sum(1 for _ in cache_folder().glob("*.kernel"))
    except OSError:
        return 0, False
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()):
            return entries, True
    except OSError:
        return entries, False


def _path(key: str) -> Path:
    return cache_folder() / f"{key}.kernel"


def _digest(key: str, code: bytes) -> bytes:
    """Covers the key too, so that a sound entry under the wrong name is refused."""
    return hashlib.sha256(key.encode() + code).digest()
