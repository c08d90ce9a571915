"""Builds prompts as token ids, and checks on load that the model reads them as we assume."""

from collections.abc import Callable
from string import ascii_uppercase

from scorer_service.engine.contract import Prompt, TokenIds
from scorer_service.errors import SetupError
from scorer_service.judging import wording
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.questions import MAX_OPTIONS, Kind, Option, Question


class PromptBuilder:
    """The parts that are the same in all prompts."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self.tokenizer = tokenizer
        self.opening = tokenizer.opening(wording.worked_examples(), wording.OPENING)
        self.closings = {
            kind: tokenizer.closing(mark, wording.ANSWER_OPENING)
            for kind, mark in wording.CLOSINGS.items()
        }
        self.head_opening = tokenizer.opening((), wording.HEAD_OPENING)
        self.head_closing = tokenizer.closing(wording.HEAD_CLOSING, wording.HEAD_ANSWER_OPENING)
        words = [wording.YES, wording.NO, *ascii_uppercase]
        numbers = [str(number) for number in range(10, 100 + MAX_OPTIONS)]
        self.labels = {label: self._label_at_boundary(label) for label in words + numbers}
        for label in words:
            if len(self.labels[label]) != 1:
                raise SetupError(f"the label {label} is not one token for this model")
        self._check_seams()
        self._fewest_tokens: dict[int, int] = {}

    def fewest_tokens(self, question: Question) -> int:
        """What the labels of its options alone take, which is known without reading them."""
        count = len(question.options)
        if question.kind is Kind.YES_NO:
            return 0
        if count not in self._fewest_tokens:
            bare = "".join(f"\n{label}." for label in wording.labels_for(question))
            self._fewest_tokens[count] = len(self.tokenizer.parts([f":{bare}"])[0])
        return self._fewest_tokens[count]

    def drafter(self, state: str) -> "Drafter":
        return Drafter(self, state)

    def _label_at_boundary(self, label: str) -> TokenIds:
        kind = Kind.YES_NO if label in (wording.YES, wording.NO) else Kind.CHOICE
        closing = self.closings[kind]
        ids = self.tokenizer.closing(wording.CLOSINGS[kind], wording.answer(label))
        if ids[: len(closing)] != closing or ids == closing:
            raise SetupError(f"the label {label} merges with the end of the prompt for this model")
        return ids[len(closing) :]

    def _check_seams(self) -> None:
        state = " Two  lines,\nthen 12 spaces? "
        question = Question(Kind.CHOICE, "Which?", (Option("one", ""), Option("two", "2.")))
        expected = self.tokenizer.whole(
            wording.worked_examples(), wording.message(state, question), wording.ANSWER_OPENING
        )
        if self.drafter(state).state_first(question).token_ids != expected:
            raise SetupError("this model's tokenizer gives other ids for a prompt taken in parts")


class Drafter:
    """Prompts about one state, which is tokenised once however many questions there are."""

    def __init__(self, builder: PromptBuilder, state: str) -> None:
        self._builder = builder
        self._state = state
        self.state_tokens = 0  # Known after the first prompt.
        self._tokenised: dict[Callable[[str], str], TokenIds] = {}

    def state_first(self, question: Question) -> Prompt:
        builder = self._builder
        [question_ids] = builder.tokenizer.parts([wording.question_part(question)])
        labels = tuple(builder.labels[label] for label in wording.labels_for(question))
        state_ids = self._state_ids(wording.state_part, builder.opening)
        return Prompt(state_ids, question_ids + builder.closings[question.kind], labels)

    def question_first(self, question: Question) -> Prompt:
        """For a fitted head. It lists the options by name, so a label is a name's first token."""
        builder = self._builder
        texts = [wording.head_question_part(question), *wording.head_label_parts(question)]
        question_ids, *named = builder.tokenizer.parts(texts)
        labels = tuple(ids[1:2] or ids for ids in named)
        state_ids = self._state_ids(wording.head_state_part, ())
        shared, own = builder.head_opening + question_ids, state_ids + builder.head_closing
        return Prompt(shared, own, labels, want_hidden=True)

    def _state_ids(self, part: Callable[[str], str], opening: TokenIds) -> TokenIds:
        if part not in self._tokenised:
            [ids] = self._builder.tokenizer.parts([part(self._state)])
            self._tokenised[part] = opening + ids
            self.state_tokens = len(ids)
        return self._tokenised[part]
