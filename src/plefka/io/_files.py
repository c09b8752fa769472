"""Errors that name their file, and writes that are whole or do not happen."""

import bz2
import contextlib
import errno
import gzip
import lzma
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

_COMPRESSIONS = {b"\x1f\x8b": gzip, b"BZh91AY": bz2, b"\xfd7zXZ": lzma}


@contextlib.contextmanager
def naming(path: str | os.PathLike) -> Iterator[None]:
    """Put the file's name before the message of any `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from error


def read_unzipped(path: str | os.PathLike) -> bytes:
    """The file's content, decompressed if it is gzip, bzip2 or xz."""
    content = Path(path).read_bytes()
    try:
        for start, module in _COMPRESSIONS.items():
            if content.startswith(start):
                return module.decompress(content)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(
            f"The {module.__name__} data is damaged ({error}). Copy the file again."
        ) from None
    return content


def check_writable(path: str | os.PathLike) -> None:
    """Raise the `OSError` that writing there would, and change nothing."""
    if Path(path).is_file() or not Path(path).exists():
        with _draft(path):
            pass


def write_atomically(path: str | os.PathLike, content: bytes) -> None:
    """Replace the file in one step, so that a failure leaves what was there."""
    if Path(path).exists() and not Path(path).is_file():
        Path(path).write_bytes(content)  # a pipe or a device must not be replaced
        return
    with _draft(path) as (draft, target):
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextlib.contextmanager
def _draft(path: str | os.PathLike) -> Iterator[tuple[Path, Path]]:
    """An empty file beside the one that it may replace."""
    target = Path(path).resolve()
    draft = target.with_name(f".plefka-{secrets.token_hex(6)}.tmp")
    try:
        # Renaming asks only the folder's permission, and the superuser has every one.
        if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
            raise PermissionError(errno.EACCES, "The file is read-only")
        draft.touch(exist_ok=False)
        yield draft, target
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
