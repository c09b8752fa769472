"""File helpers: errors that name the file, reading within the memory limit, and atomic writes."""

import bz2
import contextlib
import errno
import gc
import gzip
import io
import lzma
import os
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .._support.memory import check_memory, memory_limit

_COMPRESSIONS = {"gzip": gzip, "bzip2": bz2, "xz": lzma}
_SIGNATURE = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](1AY|\x17rE))|(?P<xz>\xfd7zXZ)")
_BLOCK, _PACKED_BLOCK = 2**20, 2**13
# The minimum memory that a reader needs per byte of content. A reader that needs more makes a
# further check.
_TEXT_COST, _BINARY_COST = 6, 3


@contextlib.contextmanager
def naming(path: str | os.PathLike) -> Iterator[None]:
    """Prefix the message of any `ValueError` with the file's name."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from error


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the cyclic garbage collector while a file is read.

    A reader creates a few small objects per line, and no reference cycles. The collector would
    repeatedly scan them, along with all of JAX's objects, and the reading time would grow faster
    than the size of the file.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_unzipped(path: str | os.PathLike) -> bytes:
    """Return the file's content, decompressed if it is gzip, bzip2 or xz.

    Reading stops with an error as soon as the content is too large to be used.
    """
    with open(path, "rb") as file:
        kind, content, limit = _compression(file), io.BytesIO(), memory_limit()
        # Small reads keep the position in the compressed file close to the data that has been
        # decompressed. The estimate of the total size depends on that.
        packed = SimpleNamespace(read=lambda size: file.read(min(size, _PACKED_BLOCK)))
        stream = file if kind is None else _COMPRESSIONS[kind].open(packed)
        cost = None
        while block := _next_block(stream, kind):
            cost = cost or (_BINARY_COST if b"\0" in block else _TEXT_COST)
            content.write(block)
            size: float = content.tell()
            if file.seekable() and (kind is None or cost * size > limit):
                # Assume that the rest of the file is compressed by the same ratio.
                size *= max(os.fstat(file.fileno()).st_size / file.tell(), 1)
            if cost * size > limit:
                check_content(size, cost)
        return content.getvalue()


def check_content(size: float, cost: float = _BINARY_COST) -> None:
    """Raise an error if `size` bytes of content, at `cost` bytes of memory each, will not fit."""
    job = f"Reading the file's content (about {size / 1e6:,.0f} MB)"
    check_memory(cost * size, job, "Use a part of the file.")


def _compression(file: io.BufferedReader) -> str | None:
    signature = _SIGNATURE.match(file.peek(8))
    return None if signature is None else signature.lastgroup


def _next_block(stream: Any, compression: str | None) -> bytes:
    try:
        return stream.read(_BLOCK)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if compression is None:
            raise
        raise ValueError(
            f"The {compression} data is damaged ({error}). Copy the file again."
        ) from None


@contextlib.contextmanager
def unzipped_path(path: str | os.PathLike) -> Iterator[Path]:
    """Yield the path of an uncompressed version of the file, for libraries that need a path."""
    if Path(path).is_file():
        with open(path, "rb") as file:
            is_plain = _compression(file) is None
        if is_plain:
            yield Path(path)
            return
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "content")).write_bytes(read_unzipped(path))
        yield copy


def check_writable(path: str | os.PathLike) -> None:
    """Raise the `OSError` that writing to `path` would raise, without changing any file."""
    if Path(path).is_file() or not Path(path).exists():
        with _draft(path):
            pass


def write_atomically(path: str | os.PathLike, content: bytes) -> None:
    """Replace the file in one step, so that a failure leaves the old file unchanged."""
    if Path(path).exists() and not Path(path).is_file():
        Path(path).write_bytes(content)  # A pipe or a device must not be replaced.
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
    """Yield an empty temporary file in the target's folder, and the resolved path of the target."""
    target = Path(path).resolve()
    draft = target.with_name(f".plefka-{secrets.token_hex(6)}.tmp")
    try:
        # Check explicitly for a read-only file, because renaming needs only permission for the
        # folder, and because `os.access` always succeeds for the superuser.
        if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
            raise PermissionError(errno.EACCES, "The file is read-only")
        draft.touch(exist_ok=False)
        yield draft, target
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
