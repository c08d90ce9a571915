"""What a call's metadata says."""

import hashlib
import hmac
import re
import uuid
from collections.abc import Iterable

from scorer_service.engine.contract import Trace
from scorer_service.service.call import Call


def read_call(metadata: Iterable[tuple[str, str]], proxy_secret: str | None) -> Call:
    pairs = list(metadata)
    named = dict(pairs)
    authorization, request_id = named.get("authorization", ""), named.get("x-request-id", "")
    if not re.fullmatch(r"[A-Za-z0-9._:-]{1,128}", request_id):
        request_id = uuid.uuid4().hex
    stamps = [value for name, value in pairs if name == "x-scorer-call"]
    stamp = _first_genuine(stamps, proxy_secret) if proxy_secret else None
    call_id = hashlib.sha256(f"{stamp} {authorization}".encode()) if stamp else None
    return Call(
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
