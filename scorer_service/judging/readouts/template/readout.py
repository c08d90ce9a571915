"""Puts a question as a prompt file says, and reads its labels at the file's temperature."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scorer_service.engine.contract import Prompt, TokenIds, common_length
from scorer_service.errors import Reason, ScorerError, SetupError
from scorer_service.judging.questions import Form, JsonText, Kind, Option, Question
from scorer_service.judging.reading import Floats, Pass, Reading, Results, State, View
from scorer_service.judging.readouts.template.config import PromptConfig, Type
from scorer_service.judging.readouts.template.labels import Label, Spellings, labels_of
from scorer_service.judging.readouts.template.renderer import Renderer
from scorer_service.judging.safe_tokenizer import SafeTokenizer, digest_of
from scorer_service.judging.sandbox_worker import Refusal, RenderError

TYPES: dict[Kind, Type] = {Kind.CHOICE: "choice", Kind.YES_NO: "noul", Kind.SCORE: "score"}
# Greedy, so it ends at the last place where no tokenizer merges: after a letter, before a gap.
UP_TO_A_SEAM = re.compile(r".*[^\W\d_](?=[ \n\",.:\u3001\u3002])", re.DOTALL)
SAMPLE = (
    "My order 4471 was due on 3 May, but the courier left it at the wrong door. I rang twice and "
    "nobody could tell me where it is! Could you send another, or give me back the $29.50?"
)


class Template:
    def __init__(self, config: PromptConfig, source: Any) -> None:
        """`source` is the transformers tokenizer. Raises SetupError, about "it"."""
        self._config, self.tokenizer = config, SafeTokenizer(source)
        self._renderer = Renderer(config, source, self.tokenizer)
        self._public: TokenIds = ()  # What comes before any state.
        chat = str(source.chat_template) if config.messages else ""
        self.digest = digest_of(config.model_dump_json(exclude={"match"}) + chat)
        try:
            self._prepare(source)
        except RenderError as error:
            raise SetupError(f"its template failed: {error}") from None

    def fewest_tokens(self, question: Question) -> int:
        return len(question.options)

    def arrange(self, question: Question) -> Question:
        return question

    def read(self, question: Question, state: State) -> Reading:
        type_, count = TYPES[question.kind], len(question.options)
        labels = self._labels(type_, count)
        try:
            prompt = self._prompt(question, state, labels)
        except RenderError as error:
            raise ScorerError(
                Reason.INVALID_REQUEST, f"the model's prompt refuses it: {error}"
            ) from None
        if prompt.length > (most := self._config.max_prompt_tokens):
            problem = (
                f"the prompt has {prompt.length} tokens; this model's prompt file allows {most}"
            )
            raise ScorerError(Reason.TOO_MANY_TOKENS, problem)
        starts = [0, *itertools.accumulate(len(label.forms) for label in labels[:-1])]
        # The file may list no before yes.
        order = slice(None, None, -1 if type_ == "noul" and self._config.noul[0] == "false" else 1)

        def scores(results: Results) -> Floats:
            by_label = np.logaddexp.reduceat(results[prompt].log_probs, starts)
            return np.asarray(by_label[order] / self._config.temperature_for(type_, count))

        return Reading("template", [Pass(prompt)], scores, [View(prompt, starts[order])])

    def _prepare(self, source: Any) -> None:
        renderer, kind = self._renderer, next(k for k in TYPES if TYPES[k] in self._config.types)
        asked = Question(kind, "Is it late?", (Option("x", "x"), Option("y", "y")))
        renderer.label_sets = {type_: [(None, ["A", "B"])] for type_ in TYPES.values()}
        text = renderer.text(self._variables(asked, "s", ["A", "B"]))
        ids = renderer.ids(text)

        def after_the_prompt(label: str) -> TokenIds:
            longer = renderer.ids(text + label)
            return longer[len(ids) :] if longer[: len(ids)] == ids else ()

        decoded = functools.partial(source.decode, clean_up_tokenization_spaces=False)
        spell = Spellings(functools.cache(after_the_prompt), self.tokenizer.trusted, decoded)
        self._tiers = {
            type_: [
                (tier.upto, labels_of(tier, self._config, spell))
                for tier in self._config.tiers(type_)
            ]
            for type_ in TYPES.values()
        }
        if max(self._config.label_ids or [0]) >= len(source):
            raise SetupError("its label_ids are not all in this model's vocabulary")
        renderer.label_sets = {
            type_: [(upto, [label.text for label in labels]) for upto, labels in tiers]
            for type_, tiers in self._tiers.items()
        }
        self._try_each_type(asked)
        labels = self._labels(TYPES[kind], 2)
        self.probe = self._prompt(asked, State(SAMPLE), labels)
        whole = renderer.text(self._variables(asked, SAMPLE, [label.text for label in labels]))
        if self.probe.token_ids != renderer.trusted_ids(whole):
            raise SetupError(
                "its template builds a control token from pieces; write each one whole"
            )
        self.opening = self.probe.token_ids
        self._public = ids[: common_length(ids, self.probe.shared)]

    def _try_each_type(self, asked: Question) -> None:
        for kind in (kind for kind in TYPES if TYPES[kind] in self._config.types):
            try:
                texts = [label.text for label in self._labels(TYPES[kind], 2)]
            except ScorerError:
                raise SetupError(f"it has no labels for a {TYPES[kind]} of two options") from None
            question = replace(asked, kind=kind)
            with contextlib.suppress(Refusal):
                short, long = (
                    self._renderer.text(self._variables(question, state, texts))
                    for state in ("s", SAMPLE)
                )
                if short == long:
                    raise SetupError("its template never shows the state; write {{ state }}")

    def _labels(self, type_: Type, count: int) -> list[Label]:
        if type_ not in self._config.types:
            problem = f"this model answers only {' and '.join(self._config.types)} questions"
            raise ScorerError(Reason.INVALID_REQUEST, problem)
        labels = next((found for upto, found in self._tiers[type_] if count <= (upto or count)), [])
        if count > min(len(labels), self._config.max_options):
            problem = f"this model has no labels for {count} options"
            raise ScorerError(Reason.INVALID_REQUEST, problem)
        return labels[:count]

    def _prompt(self, question: Question, state: State, labels: list[Label]) -> Prompt:
        texts, renderer = [label.text for label in labels], self._renderer
        text = renderer.text(self._variables(question, state.once(_value_of), texts))
        # Another state changes only the part that questions can share. That is tokenised once.
        try:
            other = renderer.text(self._variables(question, "\u00a7", texts))
        except RenderError:
            other = ""
        seam = UP_TO_A_SEAM.match(text, 0, len(text) - common_length(text[::-1], other[::-1]) + 1)
        head, heads = seam[0] if seam else "", state.once(_no_heads)
        if head not in heads:
            heads[head] = renderer.ids(head)
        shared, own = heads[head], renderer.ids(text[len(head) :], after_a_letter=bool(head))
        if not shared and not own:
            raise RenderError("it rendered nothing")
        paths = tuple(form for label in labels for form in label.forms)
        return Prompt(shared, own, paths, public=common_length(shared, self._public))

    def _variables(
        self, question: Question, state: object, labels: Sequence[str]
    ) -> dict[str, Any]:
        values = [_content(option.description, option.form) for option in question.options]
        criteria: Any = dict(zip((option.name for option in question.options), values, strict=True))
        shown = list(criteria.items())
        if question.kind is Kind.SCORE:
            criteria, shown = values, [(str(index), value) for index, value in enumerate(values)]
        elif question.kind is Kind.YES_NO:
            criteria = {
                s: v for s, v in zip(("true", "false"), values, strict=True) if v is not None
            }
            shown = [(s, criteria.get(s, self._config.noul_text.get(s))) for s in self._config.noul]
        instructions = _content(question.instructions, question.form)
        given = ["criteria"] * bool(criteria) + ["instructions"] * (instructions is not None)
        asked = {"type": TYPES[question.kind], "instructions": instructions, "criteria": criteria}
        return {
            "state": state,
            "question": asked | {"given": [*given, "type"]},
            "options": [
                {"label": label, "key": key, "description": description, "index": index}
                for index, (label, (key, description)) in enumerate(zip(labels, shown, strict=True))
            ],
        }


def _content(text: str, form: Form) -> object:
    return json.loads(text) if form == "json" else None if form == "absent" else text


def _value_of(state: str) -> object:
    return _content(state, "json" if isinstance(state, JsonText) else "text")


def _no_heads(_: str) -> dict[str, TokenIds]:
    return {}
