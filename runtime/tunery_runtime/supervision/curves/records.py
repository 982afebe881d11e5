"""TensorBoard's file format: `Event` protocol buffers in checksummed records."""

from __future__ import annotations

import struct
from typing import BinaryIO, Dict, Iterator, List, NamedTuple, Union

# A longer record holds a picture or a graph.
LONGEST_RECORD_BYTES = 1 << 18
# For each TensorFlow dtype: how `tensor_content` packs it, and the field that has it otherwise.
DTYPES = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10), 19: ("<e", 13)}

Fields = Dict[int, List[Union[int, bytes]]]


class Event(NamedTuple):
    wall_time: float
    step: int
    #: By tag, with None for what is not a scalar.
    values: dict[str, float | None]


def read_events(file: BinaryIO) -> Iterator[Event | None]:
    """One for each whole record from here on, or None where it is of no use. The file stands after it."""
    while len(header := file.read(12)) == 12 and _checksum(header[:8]) == header[8:]:
        (length,) = struct.unpack("<Q", header[:8])
        if length > LONGEST_RECORD_BYTES:
            file.seek(length, 1)
            if len(file.read(4)) < 4:
                return
            yield None
            continue
        data, checksum = file.read(length), file.read(4)
        # NFS can show a record's end before its middle, so a bad one is tried again later.
        if _checksum(data) != checksum:
            return
        try:
            yield _event(data)
        except (ValueError, IndexError, struct.error):
            yield None


def _event(data: bytes) -> Event:
    event = _fields(data)
    values = {}
    for value in _fields(_bytes(event, 5)).get(1, []):
        if isinstance(value, bytes):
            fields = _fields(value)
            values[_bytes(fields, 1).decode(errors="replace")] = _scalar(fields)
    (wall_time,) = struct.unpack("<d", _bytes(event, 1) or bytes(8))
    return Event(wall_time, _signed(_number(event, 2)), values)


def _scalar(value: Fields) -> float | None:
    if 2 in value:
        return float(struct.unpack("<f", _bytes(value, 2))[0])
    tensor = _fields(_bytes(value, 8))
    has_dimensions = 2 in _fields(_bytes(tensor, 2))
    if has_dimensions or _number(tensor, 1) not in DTYPES:
        return None
    packing, field = DTYPES[_number(tensor, 1)]
    if packing in ("<f", "<d") or 4 in tensor:
        return float(struct.unpack(packing, _bytes(tensor, 4) or _bytes(tensor, field))[0])
    number = _varint(packed, 0)[0] if (packed := _bytes(tensor, field)) else _number(tensor, field)
    return float(struct.unpack("<e", struct.pack("<H", number))[0] if packing == "<e" else _signed(number))


def _fields(message: bytes) -> Fields:
    fields: Fields = {}
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        value: int | bytes
        if key & 7 == 0:
            value, at = _varint(message, at)
        else:
            length, at = _varint(message, at) if key & 7 == 2 else (8 if key & 7 == 1 else 4, at)
            value, at = message[at : at + length], at + length
        fields.setdefault(key >> 3, []).append(value)
    return fields


def _bytes(fields: Fields, number: int) -> bytes:
    value = fields.get(number, [b""])[-1]
    return value if isinstance(value, bytes) else b""


def _number(fields: Fields, number: int) -> int:
    value = fields.get(number, [0])[-1]
    return value if isinstance(value, int) else 0


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return number & (1 << 64) - 1, at
    raise ValueError("a number of more than ten bytes")


def _crc32c_of_byte(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ (0x82F63B78 if byte & 1 else 0)
    return byte


CRC32C = [_crc32c_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC32C[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
