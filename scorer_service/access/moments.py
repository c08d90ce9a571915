"""A moment, as an operator types and reads it."""

import datetime
import re
import time

from scorer_service.errors import SetupError

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
LATEST = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC).timestamp()  # That can be shown.
WHEN_HELP = "Such as 90m, 24h or 30d from now, or an ISO date or time, by default in UTC."


def unix_time(text: str) -> float:
    if found := re.fullmatch(r"([0-9]{1,5})([smhd])|0", text.strip()):
        return time.time() + int(found[1] or 0) * UNIT_SECONDS[found[2] or "s"]
    try:
        moment = datetime.datetime.fromisoformat(text.strip())
    except ValueError:
        raise SetupError(f"{text!r} is no time; give one such as 24h, 30d or 2027-06-30") from None
    seconds = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    if seconds < time.time():
        raise SetupError(f"{text} has passed; to end a key now, revoke it")
    return min(seconds, LATEST)


def utc_time(unix_s: float) -> str:
    return datetime.datetime.fromtimestamp(unix_s, datetime.UTC).isoformat(timespec="seconds")


def expiry(text: str | None) -> float | None:
    return None if text is None or text.strip().lower() == "never" else unix_time(text)
