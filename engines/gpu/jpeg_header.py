"""Reads from a JPEG's header what the kernels in jpeg.cu need to validate its scan."""

import math
import struct
from functools import lru_cache

_SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI, _APP0, _APP15, _COM = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD, 0xE0, 0xEF, 0xFE
_LUMA_SAMPLINGS = (1, 1), (2, 1), (2, 2)  # 4:4:4, 4:2:2 and 4:2:0


def parse_header(data: bytes | memoryview) -> tuple[bytes, int] | None:
    """Return the serialised `ScanLayout` and the offset of the scan in `data`.

    Returns None unless the file is a regular baseline JPEG with three YCbCr components in one scan.
    """
    segments, offset = [], 2
    try:
        while data[offset] == 0xFF:
            marker, end = data[offset + 1], offset + 2 + (data[offset + 2] << 8 | data[offset + 3])
            if not (_APP0 <= marker <= _APP15 or marker == _COM):
                segments.append(data[offset:end])
            if marker == _SOS:
                return (_compile_layout(tuple(map(bytes, segments))), end) if end < len(data) else None
            offset = end
    except ValueError, LookupError, struct.error:
        pass
    return None


@lru_cache(maxsize=256)
def _compile_layout(segments: tuple[bytes, ...]) -> bytes:
    """Serialise a `ScanLayout`. Raises ValueError, LookupError or struct.error if `segments` are irregular."""
    frame, restart_interval = b"", 0
    huffman_tables: dict[int, bytes] = {}
    quantization_ids: set[int] = set()
    for segment in segments[:-1]:
        marker, content = segment[1], segment[4:]
        if marker in (_SOF0, _SOF1) and not frame:
            frame = content
        elif marker == _DRI:
            (restart_interval,) = struct.unpack(">H", content)
        elif marker == _DQT and len(content) % 65 == 0 and max(content[::65]) < 4:
            quantization_ids.update(content[::65])
        elif marker == _DHT:
            while content:
                end = 17 + sum(content[1:17])
                huffman_tables[content[0]] = _compile_table(content[0], content[1:17], content[17:end])
                content = content[end:]
        else:
            raise ValueError(f"Unsupported segment 0x{marker:02X}.")

    precision, height, width, component_count, components = struct.unpack(">BHHB9s", frame)
    scan_component_count, selectors, spectral_range = struct.unpack(">B6s3s", segments[-1][4:])
    sampling = [divmod(factors, 16) for factors in components[1::3]]
    block_components = [index for index, (across, down) in enumerate(sampling) for _ in range(across * down)]
    if (
        (precision, component_count, scan_component_count, spectral_range) != (8, 3, 3, b"\0\x3f\0")
        or components[::3] == b"RGB"  # not YCbCr
        or selectors[::2] != components[::3]
        or not quantization_ids.issuperset(components[2::3])
        or sampling[0] not in _LUMA_SAMPLINGS
        or sampling[1:] != [(1, 1), (1, 1)]
        or width * height < 3  # the sentinel takes 8 bytes
    ):
        raise ValueError("Unsupported frame or scan parameters.")
    mcu_count = math.ceil(width / (8 * sampling[0][0])) * math.ceil(height / (8 * sampling[0][1]))
    mcu_size = len(block_components)
    counts = mcu_count * mcu_size, mcu_size, (restart_interval or mcu_count) * mcu_size, 0
    tables = [huffman_tables[selector >> 4] + huffman_tables[0x10 + (selector & 15)] for selector in selectors[1::2]]
    return struct.pack("<4i16s", *counts, bytes(block_components)) + b"".join(tables)


@lru_cache(maxsize=256)
def _compile_table(table_id: int, code_counts: bytes, symbols: bytes) -> bytes:
    """Serialise a `HuffmanTable`, given the number of codes of each length from 1 to 16."""
    limits, offsets, next_code, symbol_count = [], [], 0, 0
    for length, count in enumerate(code_counts, 1):
        offsets.append(symbol_count - next_code)
        symbol_count += count
        limits.append((next_code + count) << (16 - length))
        next_code = (next_code + count) << 1
    is_dc = table_id < 0x10
    if table_id & ~0x13 or not len(symbols) == symbol_count <= 256 or limits[15] > 0xFFFF:
        raise ValueError(f"Invalid Huffman table 0x{table_id:02X}.")
    if is_dc and max(symbols) > 15:
        raise ValueError(f"Invalid symbol in DC table {table_id}.")
    return struct.pack("<16I16i256s", *limits, *offsets, symbols)
