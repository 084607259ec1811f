"""Files are written in a hidden folder beside their place, and moved there once they are whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_LOCK = ".lock"  # which a draft's writer holds, and the system frees if that is killed


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Gives a folder whose files replace those in `folder` if all goes well. Killed writers' drafts are cleared."""
    from filelock import FileLock

    for old in folder.glob(".gapless-*.draft"):
        with contextlib.suppress(OSError):  # it is in use, gone, or another user's
            if (old / "files").exists():  # so its writer has taken the lock
                with FileLock(old / _LOCK, timeout=0):
                    shutil.rmtree(old / "files")
                shutil.rmtree(old)
    draft = folder / f".gapless-{uuid.uuid4().hex}.draft"
    try:
        draft.mkdir()
        with FileLock(draft / _LOCK):
            (draft / "files").mkdir()
            yield draft / "files"
            _move_all(draft / "files", folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move_all(draft: Path, folder: Path) -> None:
    """It goes on through Ctrl-C, which would leave some files old and some new."""
    files = [file for file in draft.rglob("*") if file.is_file()]
    for file in files:
        target = folder / file.relative_to(draft)
        if target.exists() and not target.is_file():  # a rename would put a file in the place of a pipe or a device
            raise OSError(f"{target} exists, and is not a regular file")
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
        # safetensors makes files that only their owner can read.
        file.chmod(target.stat().st_mode if target.exists() else draft.stat().st_mode & 0o666)
    try:
        _move(files, draft, folder)
    except KeyboardInterrupt:
        _move([file for file in files if file.exists()], draft, folder)
        raise


def _move(files: list[Path], draft: Path, folder: Path) -> None:
    for file in files:
        target = folder / file.relative_to(draft)
        target.parent.mkdir(exist_ok=True, parents=True)
        os.replace(file, target)
