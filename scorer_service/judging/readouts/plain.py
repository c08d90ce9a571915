"""The readout that the APIs describe: the state, then the options under letters, as sent."""

from string import ascii_uppercase

from scorer_service.engine.contract import Prompt, TokenIds
from scorer_service.errors import SetupError
from scorer_service.intake.limits import MAX_OPTIONS
from scorer_service.judging import wording
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.judging.reading import Reading, State, View, label_reading


class Plain:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        """Checks that the model's tokenizer reads the prompt as we assume."""
        self.tokenizer = tokenizer
        self.opening = tokenizer.opening(wording.worked_examples(), wording.OPENING)
        self.closings = {
            kind: tokenizer.closing(mark, wording.ANSWER_OPENING)
            for kind, mark in wording.CLOSINGS.items()
        }
        words = [wording.YES, wording.NO, *ascii_uppercase]
        numbers = [str(number) for number in range(10, 100 + MAX_OPTIONS)]
        self.labels = {label: self._label_at_boundary(label) for label in words + numbers}
        for label in words:
            if len(self.labels[label]) != 1:
                raise SetupError(f"the label {label} is not one token for this model")
        self._check_seams()
        self.digest = tokenizer.template_digest
        lamp = Question(Kind.CHOICE, "Is it on?", (Option("on", ""), Option("off", "")))
        self.probe = self.prompt(lamp, State("The lamp is on."))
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

    def arrange(self, question: Question) -> Question:
        return question

    def read(self, question: Question, state: State) -> Reading:
        view = View(self.prompt(question, state), range(len(question.options)))
        return label_reading("plain", [view])

    def prompt(self, question: Question, state: State) -> Prompt:
        [question_ids] = self.tokenizer.parts([wording.question_part(wording.quoted(question))])
        labels = tuple(self.labels[label] for label in wording.labels_for(question))
        own = question_ids + self.closings[question.kind]
        return Prompt(state.once(self.through_state), own, labels, public=len(self.opening))

    def through_state(self, state: str) -> TokenIds:
        return self.opening + self.tokenizer.parts([wording.state_part(state)])[0]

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
        if self.prompt(question, State(state)).token_ids != expected:
            raise SetupError("this model's tokenizer gives other ids for a prompt taken in parts")
