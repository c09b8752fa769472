"""The container of all plefka's files: safetensors with a version, a description and a checksum."""

import hashlib
import json
import os
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from .._support.memory import check_memory
from ._files import unzipped_path, write_atomically


class NewerFormatError(ValueError):
    """An error for a file that may be valid, but was written in a later version of the format."""


class Format(NamedTuple):
    """A file format, with its version and the text of its errors.

    `foreign` is the message for a file in another format, and `remedy` the advice for a damaged
    file.
    """

    name: str
    version: int
    foreign: str
    remedy: str

    def write(self, path: str | os.PathLike, arrays: dict[str, Any], about: dict[str, Any]) -> None:
        """Write the arrays and their description. A failure leaves any existing file unchanged."""
        import safetensors.numpy

        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps(about | {"written_by": f"plefka {version('plefka')}"})
        header = {"format": self.name, "version": str(self.version), "about": text}
        write_atomically(
            path, safetensors.numpy.save(arrays, header | {"sha256": _digest(arrays, text)})
        )

    def read(self, path: str | os.PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the arrays and their description, after verifying the checksum."""
        import safetensors

        with unzipped_path(path) as plain:
            size = plain.stat().st_size
            with plain.open("rb") as stream:
                if size > 8 and not is_safetensors(stream.read(9)):
                    raise ValueError(self.foreign)
            try:
                with safetensors.safe_open(plain, "numpy") as file:
                    self._check_header(header := file.metadata() or {})
                    check_memory(2 * size, "Loading the file", "Use a machine with more memory.")
                    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except safetensors.SafetensorError:
                raise ValueError(
                    f"The file is cut off or damaged ({size} bytes). {self.remedy}"
                ) from None
        if _digest(arrays, header.get("about", "")) != header.get("sha256"):
            raise ValueError(
                f"The file is damaged: its content does not match its checksum. {self.remedy}"
            )
        return arrays, json.loads(header["about"])

    def _check_header(self, header: dict[str, str]) -> None:
        if header.get("format") != self.name or not str(header.get("version")).isdecimal():
            raise ValueError(self.foreign)
        if int(header["version"]) > self.version:
            raise NewerFormatError(
                f"The file has format version {header['version']}, but this release of plefka "
                f"reads only up to version {self.version}. Upgrade plefka."
            )


def is_safetensors(content: bytes) -> bool:
    """Return whether the content starts as safetensors does: a header length, followed by JSON."""
    return content[5:9] == b"\0\0\0{"


def _digest(arrays: dict[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()
