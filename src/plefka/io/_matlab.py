"""A listing of the arrays in a MAT-file (up to v7) that does not load their values.

SciPy then decodes the chosen array. SciPy's `whosmat` is not used for the listing, because it gives
no sizes in bytes, does not look inside structs, and fails on MATLAB objects.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from ._arrays import Arrays, Stored

_HEADER, _BLOCK = 128, 2**16
_MATRIX, _COMPRESSED = 14, 15  # data element types of the MAT-file format
_STRUCT, _COMPLEX = 2, 0x800  # the array class of structs, and the flag for complex arrays
# The NumPy kind of each MATLAB array class. The remaining classes (strings, dates, tables and
# function handles) do not store their values in the variable.
_KINDS = {1: "O", _STRUCT: "V", 4: "U"} | dict.fromkeys(range(5, 16), "f")


class _Variable:
    """A forward-only stream of the decompressed bytes of the variable at offset `start`."""

    def __init__(self, file: Any, order: str, start: int) -> None:
        file.seek(start)
        self.file, self.order, self.start, self.position = file, order, start, 0
        self.inflater: Any = None
        kind, size = self.numbers(self.read(8))
        self.end, self.position = start + 8 + size, 0
        if kind == _COMPRESSED:
            self.inflater = zlib.decompressobj()
        else:
            file.seek(start)

    def read(self, count: int) -> bytearray:
        found = bytearray()
        while (left := count - len(found)) > 0:
            if self.inflater is None:
                packed = block = self.file.read(left)
            else:
                packed = self.inflater.unconsumed_tail or self.file.read(_BLOCK)
                block = self.inflater.decompress(packed, left)
            if not (packed or block):
                raise EOFError("a variable ends early")
            found += block
        self.position += count
        return found

    def skip_to(self, position: int) -> None:
        while self.position < position:
            self.read(min(position - self.position, _BLOCK))

    def numbers(self, data: bytearray) -> tuple[int, ...]:
        return struct.unpack(f"{self.order}{len(data) // 4}I", data)

    def element(self) -> bytearray:
        """Read the next element's data. Data of up to four bytes may be stored inside the tag."""
        kind, size = self.numbers(tag := self.read(8))
        return tag[4 : 4 + (kind >> 16)] if kind >> 16 else self.read(size + -size % 8)[:size]

    def tagged(self, kind: int, data: bytes | bytearray) -> bytes:
        tag = struct.pack(f"{self.order}II", kind, len(data))
        return b"".join([tag, data, bytes(-len(data) % 8)])


def matlab_arrays(file: Any) -> Arrays:
    """List the arrays of a MAT-file. A field of a struct is named `outer.inner`."""
    header, size = file.read(_HEADER), file.seek(0, io.SEEK_END)
    arrays: dict[str, Stored] = {}
    start = _HEADER
    while start < size:
        variable = _Variable(file, ">" if header[-2:] == b"MI" else "<", start)
        arrays.update(_arrays_in(variable, header, "", variable.numbers(variable.read(8))[1]))
        start = variable.end
    if start > size:
        raise EOFError("its last variable is incomplete")
    return Arrays(arrays, "a MATLAB file")


def _arrays_in(
    variable: _Variable, header: bytes, name: str, size: int
) -> Iterator[tuple[str, Stored]]:
    """Yield the array of `size` bytes whose tag was just read, or its fields if it is a struct."""
    end = variable.position + size
    if not size or (form := variable.numbers(flags := variable.element())[0] & 0xFF) not in _KINDS:
        return
    shape, stored_name = variable.numbers(dimensions := variable.element()), variable.element()
    name, values = name or stored_name.decode("latin1"), variable.position

    def read() -> Any:
        import scipy.io

        again = _Variable(variable.file, variable.order, variable.start)
        again.skip_to(values)
        # Build a MAT-file that holds only this array, under the name x.
        parts = again.tagged(6, flags), again.tagged(5, dimensions), again.tagged(1, b"x")
        alone = header + again.tagged(_MATRIX, b"".join([*parts, again.read(end - values)]))
        return scipy.io.loadmat(io.BytesIO(alone), spmatrix=False)["x"]

    if form == _STRUCT and math.prod(shape) == 1:
        (width,), fields = variable.numbers(variable.element()), variable.element()
        following = variable.position
        for k in range(0, len(fields), width or 1):
            variable.skip_to(following)
            field = fields[k : k + width].split(b"\0")[0].decode("latin1")
            size = variable.numbers(variable.read(8))[1]
            following = variable.position + size
            yield from _arrays_in(variable, header, f"{name}.{field}", size)
    elif name:  # A variable with no name holds the internal data of MATLAB's objects.
        kind = "c" if variable.numbers(flags)[0] & _COMPLEX else _KINDS[form]
        yield name, Stored(shape, kind, size=lambda: size, read=read)
