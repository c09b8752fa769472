"""What plefka's files share: safetensors, with a version, a description and a checksum."""

import hashlib
import json
import os
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from ._files import write_atomically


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

    def read(self, content: bytes) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The arrays and the description, once they have passed the checksum."""
        import safetensors.numpy

        if len(content) > 8 and content[8:9] != b"{":
            raise ValueError(self.foreign)
        try:
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        except ValueError:
            raise ValueError(
                f"It is cut off or damaged in its header ({len(content)} bytes). {self.remedy}"
            ) from None
        header = header.get("__metadata__") or {}
        if header.get("format") != self.name or not str(header.get("version")).isdecimal():
            raise ValueError(self.foreign)
        if int(header["version"]) > self.version:
            raise NewerFormatError(
                f"It has format version {header['version']}, which is newer than this plefka's "
                f"{self.version}. Upgrade plefka."
            )
        try:
            arrays = safetensors.numpy.load(content)
        except safetensors.SafetensorError:
            raise ValueError(
                f"It is cut off or damaged in its arrays ({len(content)} bytes). {self.remedy}"
            ) from None
        if _digest(arrays, header.get("about", "")) != header.get("sha256"):
            raise ValueError(
                f"It is damaged: its content does not match its checksum. {self.remedy}"
            )
        return arrays, json.loads(header["about"])


def _digest(arrays: dict[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()
