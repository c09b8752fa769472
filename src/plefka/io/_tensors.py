"""What plefka's files share: safetensors, with a version, a description and a checksum."""

import hashlib
import json
import os
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from .._support.memory import check_memory
from ._files import unzipped_path, write_atomically


class NewerFormatError(ValueError):
    """The file may well be sound, but a later release wrote it."""


class Format(NamedTuple):
    """A kind of file, and what to say of one that is of another kind or damaged."""

    name: str
    version: int
    foreign: str
    remedy: str

    def write(self, path: str | os.PathLike, arrays: dict[str, Any], about: dict[str, Any]) -> None:
        """Write the whole file, or change nothing."""
        import safetensors.numpy

        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps(about | {"written_by": f"plefka {version('plefka')}"})
        header = {"format": self.name, "version": str(self.version), "about": text}
        write_atomically(
            path, safetensors.numpy.save(arrays, header | {"sha256": _digest(arrays, text)})
        )

    def read(self, path: str | os.PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the arrays and the description, once they have passed the checksum."""
        import safetensors

        with unzipped_path(path) as plain:
            size = plain.stat().st_size
            with plain.open("rb") as stream:
                if size > 8 and not is_safetensors(stream.read(9)):
                    raise ValueError(self.foreign)
            try:
                with safetensors.safe_open(plain, "numpy") as file:
                    self._check_header(header := file.metadata() or {})
                    check_memory(2 * size, "Loading it", "Use a machine with more memory.")
                    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except safetensors.SafetensorError:
                raise ValueError(
                    f"It is cut off or damaged ({size} bytes). {self.remedy}"
                ) from None
        if _digest(arrays, header.get("about", "")) != header.get("sha256"):
            raise ValueError(
                f"It is damaged: its content does not match its checksum. {self.remedy}"
            )
        return arrays, json.loads(header["about"])

    def _check_header(self, header: dict[str, str]) -> None:
        if header.get("format") != self.name or not str(header.get("version")).isdecimal():
            raise ValueError(self.foreign)
        if int(header["version"]) > self.version:
            raise NewerFormatError(
                f"It has format version {header['version']}, which is newer than this plefka's "
                f"{self.version}. Upgrade plefka."
            )


def is_safetensors(content: bytes) -> bool:
    """Whether the content starts with a header's length, and then its JSON."""
    return content[5:9] == b"\0\0\0{"


def _digest(arrays: dict[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()
