"""The labels of a prompt file, and the tokens at which each is read."""

import itertools
import re
from collections.abc import Callable, Iterator
from string import ascii_uppercase
from typing import NamedTuple

from scorer_service.engine.contract import TokenIds
from scorer_service.errors import SetupError
from scorer_service.judging.readouts.template.config import PromptConfig, Tier

MOST_LABELS = 256
PAIRS = list(map("".join, itertools.product(ascii_uppercase, repeat=2)))
NAMED_SETS = {"A-Z": [*ascii_uppercase], "A-Z+": [*ascii_uppercase, *PAIRS], "pairs": PAIRS}


class Label(NamedTuple):
    text: str
    forms: tuple[TokenIds, ...]  # Their probabilities add up.


class Spellings(NamedTuple):
    after_the_prompt: Callable[[str], TokenIds]  # Empty if it merges with the prompt.
    alone: Callable[[str], TokenIds]
    decoded: Callable[[TokenIds], str]


def labels_of(tier: Tier, config: PromptConfig, spell: Spellings) -> list[Label]:
    texts = _texts(tier.labels)
    if config.label_ids is not None:
        if len(texts) != len(config.label_ids):
            raise SetupError("its labels and label_ids differ in length")
        return [Label(text, ((id_,),)) for text, id_ in zip(texts, config.label_ids, strict=True)]
    labels = list(itertools.islice(_distinct(tier, texts, config, spell), MOST_LABELS))
    for shorter, longer in itertools.pairwise(sorted(labels, key=lambda label: label.forms)):
        if longer.forms[0][: len(shorter.forms[0])] == shorter.forms[0]:
            raise SetupError(f"its label {shorter.text!r} is the beginning of {longer.text!r}")
    return labels


def _texts(labels: str | list[str]) -> list[str]:
    if isinstance(labels, list):
        return labels
    if numbers := re.fullmatch(r"([0-9]{1,3})-([0-9]{1,3})", labels):
        return [str(n).zfill(len(numbers[1])) for n in range(int(numbers[1]), int(numbers[2]) + 1)]
    if labels not in NAMED_SETS:
        raise SetupError(f"its labels {labels!r} are none of {', '.join(NAMED_SETS)} or 10-99")
    return NAMED_SETS[labels]


def _distinct(
    tier: Tier, texts: list[str], config: PromptConfig, spell: Spellings
) -> Iterator[Label]:
    taken: set[TokenIds] = set()
    for text in texts:
        if (forms := _forms(text, config, spell)) and forms[0] not in taken:
            taken.update(forms)
            yield Label(text, forms)
        elif len(text) == 1 or tier.labels not in ("A-Z+", "pairs"):
            if config.label_tokens != "standalone" and not spell.after_the_prompt(text):
                raise SetupError(
                    f"its label {text!r} merges with the end of the prompt. If that is a space, "
                    "move it to the labels"
                )
            raise SetupError(
                f"its label {text!r} is not one distinct token where it is read. "
                'Labels of several tokens need "label_tokens": "joint"'
            )


def _forms(text: str, config: PromptConfig, spell: Spellings) -> tuple[TokenIds, ...]:
    if config.label_forms:
        spelled = (spell.alone(form.replace("{label}", text)) for form in config.label_forms)
        forms = tuple(dict.fromkeys(ids for ids in spelled if len(ids) == 1))
        return forms if len(text) == 1 or forms[:1] == (spell.after_the_prompt(text),) else ()
    if config.label_tokens == "standalone":
        ids = spell.alone(text)
        return (ids,) if len(ids) == 1 and spell.decoded(ids) == text else ()
    ids = spell.after_the_prompt(text)
    return (ids,) if len(ids) == 1 or (ids and config.label_tokens == "joint") else ()
