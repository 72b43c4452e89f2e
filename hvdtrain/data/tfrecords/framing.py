"""The framing of a TFRecord file: a record is a length, the length's checksum, the data, and the data's checksum."""

import struct

import google_crc32c
import numpy as np

from hvdtrain.data.tfrecords import ranges
from hvdtrain.errors import InputError
from hvdtrain.files import limits
from hvdtrain.files.locations import Location

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
# The first bytes of gzip and zlib files.
_COMPRESSED = (b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@limits.within_memory
def offsets(path: Location) -> np.ndarray:
    """The offset of each record, followed by the size of the file. Only the records' headers are looked at."""
    found = [0]
    size = path.stat().st_size
    with ranges.scanning(path) as read_range:
        while (start := found[-1]) < size:
            header = read_range(start, start + _HEADER.size)
            length, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if len(header) == _HEADER.size and checksum != _checksum(header[:8]):
                raise _damaged(path, start, len(found) - 1) if start else _not_tfrecords(path, header)
            found.append(start + _HEADER.size + length + _FOOTER.size)
            if found[-1] > size:
                raise InputError(
                    f"{path} is truncated: record {len(found) - 2} starts at offset {start}, and the file ends "
                    f"inside it, at {size}; write or copy the shard again"
                )
            if length > limits.TFRECORD.most:
                raise limits.TFRECORD.exceeded_by(f"record {len(found) - 2} of {path}")
    return np.array(found, np.int64)


def unframe(framed: bytes, start: int, end: int, path: Location, number: int) -> bytes:
    """The data of the record `number`, from what was read between the offsets `start` and `end`."""
    if len(framed) < end - start:
        raise InputError(
            f"{path} is truncated inside record {number}, at offset {start}; write or copy the shard again"
        )
    data = framed[_HEADER.size : -_FOOTER.size]
    if _HEADER.unpack_from(framed)[0] != len(data) or _FOOTER.pack(_checksum(data)) != framed[-_FOOTER.size :]:
        raise _damaged(path, start, number)
    return data


def _damaged(path: Location, start: int, number: int) -> InputError:
    return InputError(f"{path} is damaged in record {number}, at offset {start}; write or copy the shard again")


def _not_tfrecords(path: Location, header: bytes) -> InputError:
    if header.startswith(_COMPRESSED):
        return InputError(f"{path} is compressed, so a rank cannot seek to its own records; unpack it first")
    return InputError(f"{path} is not a TFRecord file; give a pattern that matches the shards only")
