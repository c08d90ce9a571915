"""The question first, so that it is cached; the answer is read as an option's own name.

Each option's description serves as its worked example. Fits depend on these words.
"""

import itertools
from collections.abc import Sequence

from scorer_service.engine.contract import Prompt, TokenIds, common_length
from scorer_service.judging import wording
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.ordering import as_people_sort
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.judging.reading import Reading, State, View, label_reading

LONGEST_NAME_CHARS = 80
# The instructions follow each text too, which helps a small model, while that costs this little.
REPEATED_CHARS, ALL_REPEATED_CHARS = 120, 1600


class Names:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._opening = tokenizer.opening((), "Question")
        self._turn = tokenizer.closing(".", "Text")

    def arrange(self, question: Question) -> Question:
        return as_people_sort(question)

    def read(self, question: Question, state: State) -> Reading:
        view = View(self.prompt(question, state), range(len(question.options)))
        return label_reading("names", [view], question_first=True)

    def prompt(self, question: Question, state: State) -> Prompt:
        shared, labels = self._question(wording.quoted(question))
        own = self.after_question(question, state.text)
        return Prompt(shared, own, labels, public=len(self._opening))

    def after_question(self, question: Question, text: str) -> TokenIds:
        before_answer = _before_answer(wording.quoted(question))
        return self._tokenizer.parts([f': "{wording.quote(text)}"{before_answer}'])[0]

    def _question(self, question: Question) -> tuple[TokenIds, tuple[TokenIds, ...]]:
        """All up to the state, and the labels."""
        instructions = question.instructions or wording.NO_INSTRUCTIONS
        names, labels = self._names_and_labels(question.options)
        before_answer = _before_answer(question)

        listed, examples = [], []
        for name, option in zip(names, question.options, strict=True):
            meaning = _meaning(option, name)
            listed.append(f"- {wording.option_line(Option(name, meaning))}\n")
            if meaning or question.kind is not Kind.YES_NO:  # "Yes" is no example of a yes.
                examples.append(f': "{meaning or name}"{before_answer} {name}\n\nText')
        asked = f": {instructions}\nOptions:\n{''.join(listed)}Answer with one option for each text"
        asked_ids, example_ids = self._tokenizer.parts([asked, "".join(examples)])
        return self._opening + asked_ids + self._turn + example_ids, labels

    def _names_and_labels(
        self, options: Sequence[Option]
    ) -> tuple[list[str], tuple[TokenIds, ...]]:
        names = [_spoken(option)[:LONGEST_NAME_CHARS].rstrip() for option in options]
        if len(set(paths := self._paths(names))) < len(names):
            names = [f"{number}. {name}" for number, name in enumerate(names, 1)]
            paths = self._paths(names)
        return names, _as_far_as_they_differ(paths)

    def _paths(self, names: list[str]) -> list[TokenIds]:
        """With what follows a name, so that none is a prefix of another."""
        return self._tokenizer.parts([f" {name}\n\nText" for name in names])


def _before_answer(question: Question) -> str:
    instructions = question.instructions or wording.NO_INSTRUCTIONS
    repeats = len(instructions) <= min(REPEATED_CHARS, ALL_REPEATED_CHARS / len(question.options))
    return f"\nQuestion: {instructions}\nAnswer:" if repeats else "\nAnswer:"


def option_text(option: Option) -> str:
    return ": ".join(filter(None, [spoken(option.name), option.description]))


def spoken(name: str) -> str:
    return " ".join(name.replace("_", " ").split())


def _spoken(option: Option) -> str:
    return spoken(option.name) or " ".join(option.description.split()) or "(blank)"


def _meaning(option: Option, shown: str) -> str:
    """What the shown name leaves unsaid."""
    name = spoken(option.name)
    parts = [name if name not in shown else "", option.description.strip()]
    return ": ".join(part for part in parts if part and part != shown)


def _as_far_as_they_differ(paths: list[TokenIds]) -> tuple[TokenIds, ...]:
    lengths = dict.fromkeys(paths, 1)
    for pair in itertools.pairwise(sorted(paths)):
        common = common_length(*pair)
        for path in pair:
            lengths[path] = max(lengths[path], common + 1)
    return tuple(path[: lengths[path]] for path in paths)
