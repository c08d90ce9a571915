"""What the heads of fits format 1 read: the last hidden state, with the question first."""

from scorer_service.engine.contract import Prompt, Tap, TokenIds
from scorer_service.judging import wording
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.questions import Question
from scorer_service.judging.reading import Pass, Reading, State, View


class LastState:
    def __init__(self, tokenizer: ChatTokenizer, layers: int) -> None:
        self._tokenizer = tokenizer
        self._layers = layers
        self._opening = tokenizer.opening((), "Question")
        self._closing = tokenizer.closing(".", "In one word, the answer is")

    def features(self, question: Question, state: State) -> Reading:
        prompt = self.prompt(question, state)
        passes, view = [Pass(prompt, question_first=True)], View(prompt, range(len(prompt.labels)))
        return Reading("head", passes, lambda results: results[prompt].pooled[0], [view])

    def prompt(self, question: Question, state: State) -> Prompt:
        """No letters: the hidden state should hold an option's meaning, not its place."""
        question = wording.quoted(question)
        lines = list(map(wording.option_line, question.options))
        listed = "".join(f"- {line}\n" for line in lines)
        asked = f": {question.instructions or wording.NO_INSTRUCTIONS}\n{listed}\nText"
        # Label mass counts each option's first token, found behind a colon that makes the seam.
        asked_ids, *named = self._tokenizer.parts([asked, *(f": {line[:100]}" for line in lines)])
        labels = tuple(ids[1:2] or ids for ids in named)
        own = state.once(self._from_state)
        last = Tap(self._layers, len(own) - 1, len(own))
        return Prompt(self._opening + asked_ids, own, labels, (last,), len(self._opening))

    def _from_state(self, state: str) -> TokenIds:
        [ids] = self._tokenizer.parts([wording.quote(f":\n{state}") + "\n\nAnswer"])
        return ids + self._closing
