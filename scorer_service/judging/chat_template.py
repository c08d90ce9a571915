"""What a model's chat template writes around a message."""

import datetime
import itertools
import re
from collections.abc import Sequence
from typing import Any

from scorer_service.errors import SetupError
from scorer_service.judging.sandbox import SANDBOX
from scorer_service.judging.sandbox_worker import RenderError

MESSAGE, EARLIER_MESSAGE, EARLIER_ANSWER = "\x00message\x00", "\x00asked\x00", "\x00answered\x00"
DATE_CODES = "aAbBcdDeFHIjmMpSTuwxXyYzZ"
# For templates that write today's date. The real one would change the answers overnight.
PINNED_DATE = datetime.datetime(2026, 1, 1)
PINNED_FIELDS = {f"%{code}": PINNED_DATE.strftime(f"%{code}") for code in DATE_CODES}
# Without padding. Windows' strftime lacks this flag.
PINNED_FIELDS |= {
    f"%-{code[1]}": str(int(text)) if text.strip().isdigit() else text
    for code, text in PINNED_FIELDS.items()
}
# Hides transformers' function of this name. A template can be given data, but no function.
STRFTIME_MACRO = (
    "{% macro strftime_now(pattern) %}{% set date = namespace(text=pattern) %}"
    "{% for code, value in pinned_date.items() %}"
    "{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)
# Each template has its own name for this switch, and ignores the others.
NO_THINKING = {"enable_thinking": False, "thinking": False, "reasoning": False}
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
THINKING_TAG = re.compile(r"think|thought|reason", re.IGNORECASE)
CLOSING_TAG = re.compile(r"/|end|stop", re.IGNORECASE)

Turns = Sequence[tuple[str, str]]  # A message and its answer.


def require_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise SetupError("the model has no chat template; name a file with SCORER_CHAT_TEMPLATE")


def render_chat(tokenizer: Any, messages: list[dict[str, str]], **switches: bool) -> str:
    """What `apply_chat_template` gives, within the sandbox's bounds. Raises RenderError."""
    try:
        [rendered] = SANDBOX.render(
            "chat",
            conversations=[messages],
            add_generation_prompt=True,
            chat_template=STRFTIME_MACRO + tokenizer.get_chat_template(),
            pinned_date=PINNED_FIELDS,
            **tokenizer.special_tokens_map | switches,
        )
    except RenderError as error:
        raise RenderError(f"the model's chat template failed: {error}") from None
    return rendered


def around_message(tokenizer: Any, earlier: Turns) -> tuple[str, str]:
    """All before the user's message, and all from there to the assistant's turn."""
    contents = [*(content for turn in earlier for content in turn), MESSAGE]
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": content} for content in contents]
    try:
        rendered = render_chat(tokenizer, messages, **NO_THINKING)
    except RenderError as error:
        raise SetupError(str(error)[:400]) from None
    if rendered.count(MESSAGE) != 1:
        raise SetupError("the model's chat template does not show the user's message exactly once")
    before, after = rendered.split(MESSAGE)
    thinking = [tag for tag in TAG.findall(after) if THINKING_TAG.search(tag)]
    if thinking and not CLOSING_TAG.search(thinking[-1]):
        raise SetupError(
            f"the model's chat template opens a {thinking[-1]} block and cannot close it"
        )
    return before, after


def answer_channel(tokenizer: Any) -> str:
    """The tags with which earlier answers begin, where the template leaves them to the model."""
    before, after = around_message(tokenizer, [(EARLIER_MESSAGE, EARLIER_ANSWER)])
    lead = before.partition(EARLIER_MESSAGE)[2].partition(EARLIER_ANSWER)[0]
    start = len(lead)
    for tag in reversed(list(TAG.finditer(lead))):
        if tag[0] in after or THINKING_TAG.search(tag[0]):
            return lead[start:]
        start = tag.start()
    return ""
