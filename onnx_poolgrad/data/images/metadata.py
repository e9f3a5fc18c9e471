"""Parts an image file's metadata from its pixels.

Pillow gives up on a file, or forgets its orientation, over an odd tag that a viewer never looks at.
"""

from __future__ import annotations

import contextlib
import re
import struct
import zlib
from collections.abc import Iterator

_JPEG, _PNG = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
_EXIF_PREFIX = b"Exif\0\0"
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}

_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, b"\xff\xd9"
_JPEG_NOTES = {*range(0xE1, 0xEE), 0xEF, 0xFE}
"""Comments and the application segments, but for JFIF's and Adobe's, which say how colours are coded."""
_PNG_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_MOST_TEXT_BYTES = 2**22

ORIENTATION = 274
_TIFF_NOTES = {*range(269, 273), ORIENTATION, 282, 283, 285, 296, 305, 306, 315, 316, 700}
_TIFF_NOTES |= {33432, 33723, 34377, 34665, 34675, 34853, 40965}
"""Names, dates, the resolution, XMP, IPTC, ICC, and the pointers to EXIF's and GPS's tags."""
_NUMBER_FORMATS = {1: "B", 2: "c", 3: "H", 4: "I", 6: "b", 7: "B", 8: "h", 9: "i", 11: "f"}


def without_metadata(data: bytes) -> tuple[bytes, list[bytes]]:
    """The file, and the blocks that were taken from it. Damage is left for the decoder to find."""
    if data.startswith(_JPEG):
        segments, scans = _jpeg_parts(data)
        kept = (segment for segment in segments if segment[1] not in _JPEG_NOTES)
        return b"".join([_JPEG, *kept, scans]), [segment[4:] for segment in segments if segment[1] == 0xE1]
    if data.startswith(_PNG):
        chunks = list(_png_chunks(data))
        kept = (chunk for chunk in chunks if chunk[4:8] in _PNG_PIXELS)
        return b"".join([_PNG, *kept]), [_png_note(x) for x in chunks if x[4:8] not in _PNG_PIXELS]
    if data.startswith((b"II*\0", b"MM\0*")):
        bare = _bare_tiff(data)
        return bare, [] if bare is data else [data]
    if data.startswith(b"ftyp", 4):
        # An AVIF file turns its image by boxes of its own. Under another type, its EXIF item is passed over.
        head = data[: data.find(b"mdat")]
        return head.replace(b"\0\0Exif", b"\0\0skip", 1) + data[len(head) :], []
    return data, []


def jpeg_scans(data: bytes) -> bytes:
    """The coded pixels, which tagging a photo leaves as they are. Empty for any other kind of file."""
    return _jpeg_parts(data)[1].partition(_END_OF_IMAGE)[0] if data.startswith(_JPEG) else b""


def orientation_in(blocks: list[bytes]) -> int:
    """As EXIF numbers it: EXIF's own, or else XMP's, or else 1 for upright."""
    for block in blocks:
        exif = block.removeprefix(_EXIF_PREFIX).removeprefix(_EXIF_PREFIX)
        for order, tag, entry in _entries(exif):
            (kind,) = struct.unpack_from(order + "H", entry, 2)
            if tag == ORIENTATION and kind in _NUMBER_FORMATS:
                with contextlib.suppress(ValueError, OverflowError):
                    return int(struct.unpack_from(order + _NUMBER_FORMATS[kind], entry, 8)[0])
    found = (re.search(rb"tiff:Orientation(?:=[\"']|>)([1-8])", block) for block in blocks)
    return next((int(match[1]) for match in found if match), 1)


def _jpeg_parts(data: bytes) -> tuple[list[bytes], bytes]:
    """The segments before the first scan, and the rest."""
    segments, start = [], len(_JPEG)
    while (marker := _JPEG_MARKER.search(data, start)) and marker[1][0] != _START_OF_SCAN:
        start = marker.end(1) + max(2, int.from_bytes(marker[2], "big"))
        segments.append(data[marker.start() : start])
    return segments, data[marker.start() :] if marker else b""


def _png_chunks(data: bytes) -> Iterator[bytes]:
    start = len(_PNG)
    while chunk := data[start : start + 12 + int.from_bytes(data[start : start + 4], "big")]:
        yield chunk
        if chunk[4:8] == b"IEND" or not chunk[4:8].isalpha():
            return
        start += len(chunk)


def _png_note(chunk: bytes) -> bytes:
    """The EXIF or XMP that a chunk may hold. ImageMagick writes EXIF as hexadecimal text."""
    kind, body = chunk[4:8], chunk[8:-4]
    keyword, _, text = body.partition(b"\0")
    if keyword not in (b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif"):
        return body if kind == b"eXIf" else b""
    is_packed = kind == b"zTXt" or (kind == b"iTXt" and text.startswith(b"\1"))
    text = {b"zTXt": text[1:], b"iTXt": text[2:].split(b"\0", 2)[-1]}.get(kind, text)
    try:
        text = zlib.decompressobj().decompress(text, _MOST_TEXT_BYTES) if is_packed else text
        return bytes.fromhex(text.split(b"\n", 3)[-1].decode()) if keyword.startswith(b"Raw") else text
    except (zlib.error, ValueError):
        return b""


def _entries(tiff: bytes) -> Iterator[tuple[str, int, bytes]]:
    """The byte order, the tag and the twelve bytes of each entry of the first directory, while they last."""
    if order := _BYTE_ORDERS.get(tiff[:2]):
        with contextlib.suppress(struct.error):
            (start,) = struct.unpack_from(order + "I", tiff, 4)
            for number in range(*struct.unpack_from(order + "H", tiff, start)):
                (entry,) = struct.unpack_from("12s", tiff, start + 2 + 12 * number)
                yield order, struct.unpack_from(order + "H", entry)[0], entry


def _bare_tiff(tiff: bytes) -> bytes:
    """Its first page alone. All else stays in its place, since entries point to it."""
    entries = list(_entries(tiff))
    order = _BYTE_ORDERS[tiff[:2]]
    # A count that is too high takes in bytes which are no entries, and must not be moved.
    if not entries or not all(0 < struct.unpack_from(order + "H", x, 2)[0] < 256 for *_, x in entries):
        return tiff
    kept = [entry for _, tag, entry in entries if tag not in _TIFF_NOTES]
    (start,) = struct.unpack_from(order + "I", tiff, 4)
    directory = b"".join([struct.pack(order + "H", len(kept)), *kept, bytes(4)])
    return b"".join([tiff[:start], directory, tiff[start + len(directory) :]])
