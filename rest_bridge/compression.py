"""Content-Encoding, at a bounded cost. aiohttp's own decoding would refuse in plain text."""

import io
import sys
import zlib
from collections.abc import Callable
from typing import Any

from scorer_service.errors import Reason, ScorerError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Each frame needs a new decompressor, and 2 MiB can hold 200,000 empty ones.
MAX_FRAMES = 1024
# A decompressor copies whatever it is given past the end of its frame.
PIECE_BYTES = 2**13

DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "zstd": zstd.ZstdDecompressor,
    "deflate": zlib.decompressobj,
}
ENCODINGS = ("identity", *DECOMPRESSORS)


def decompress(data: bytes, encoding: str, most_bytes: int) -> bytes:
    """Stops at `most_bytes`."""
    if encoding == "identity":
        return data
    source, decoded = io.BytesIO(data), bytearray()
    for _ in range(MAX_FRAMES):
        frame = DECOMPRESSORS[encoding]()
        try:
            while not frame.eof and len(decoded) < most_bytes:
                if not (piece := source.read(PIECE_BYTES)):
                    raise incomplete(encoding)
                decoded += frame.decompress(piece, most_bytes - len(decoded))
        except (zlib.error, zstd.ZstdError):
            raise incomplete(encoding) from None
        if len(decoded) == most_bytes or source.seek(-len(frame.unused_data), 1) == len(data):
            return bytes(decoded)
    problem = f"the body has over {MAX_FRAMES} {encoding} frames; compress it as one"
    raise ScorerError(Reason.INVALID_REQUEST, problem)


def incomplete(encoding: str) -> ScorerError:
    return ScorerError(Reason.INVALID_REQUEST, f"the body is not complete {encoding} data")
