"""One call: what its metadata says, and what is learned about it on the way."""

import hashlib
import hmac
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from scorer_service.engine.contract import Trace


@dataclass
class Call:
    method: str
    authorization: str
    trace: Trace
    # The same for all of our proxy's attempts; else unique. No caller can choose it.
    id: str
    stamp_rejected: bool  # It was stamped, but not with our secret.
    key_name: str = ""
    questions: int = 0
    input_tokens: int = 0
    low_mass_answers: int = 0


def read_call(method: str, metadata: Iterable[tuple[str, str]], proxy_secret: str | None) -> Call:
    pairs = list(metadata)
    named = dict(pairs)
    authorization, request_id = named.get("authorization", ""), named.get("x-request-id", "")
    if not re.fullmatch(r"[A-Za-z0-9._:-]{1,128}", request_id):
        request_id = uuid.uuid4().hex
    stamps = [value for name, value in pairs if name == "x-scorer-call"]
    stamp = _first_genuine(stamps, proxy_secret) if proxy_secret else None
    call_id = hashlib.sha256(f"{stamp} {authorization}".encode()) if stamp else None
    return Call(
        method,
        authorization,
        Trace(request_id),
        call_id.hexdigest() if call_id else uuid.uuid4().hex,
        stamp_rejected=bool(stamps) and not stamp,
    )


def _first_genuine(stamps: Iterable[str], proxy_secret: str) -> str | None:
    """The proxy stamps each call SECRET:ID. A JSON call passes it twice, and the first counts."""
    for stamp in stamps:
        secret, _, unique = stamp.rpartition(":")
        if unique and hmac.compare_digest(secret.encode(errors="replace"), proxy_secret.encode()):
            return unique
    return None
