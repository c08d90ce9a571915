"""From a prompt file and a question to text and token ids.

Control tokens that the file or the chat template writes get the tokenizer's secret mark. Any other
text that spells one, however it came about, stays text.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from jinja2 import TemplateError, nodes

from scorer_service.engine.contract import TokenIds
from scorer_service.errors import SetupError
from scorer_service.judging.chat_template import render_chat, require_template
from scorer_service.judging.readouts.template.config import PromptConfig
from scorer_service.judging.safe_tokenizer import SafeTokenizer
from scorer_service.judging.sandbox import SANDBOX
from scorer_service.judging.sandbox_worker import RenderError, environment


class Renderer:
    def __init__(self, config: PromptConfig, source: Any, tokenizer: SafeTokenizer) -> None:
        """`source` is the transformers tokenizer."""
        self._config, self._source, self._tokenizer = config, source, tokenizer
        self._mark, self._hidden = tokenizer.mark, tokenizer.mark[::-1]
        self._boundary = f"\0{tokenizer.mark[1:]}\0"
        self._reserved = re.compile(_any_of(tokenizer.reserved) or "(?!)")
        sources = [message.content for message in config.messages] or [config.prompt or ""]
        for text in sources:
            _check_source(text)
        if config.messages:
            require_template(source)
        self._sources = list(map(self._marked, sources))
        self.label_sets: dict[str, Any] = {}

    def text(self, variables: dict[str, Any]) -> str:
        """Raises RenderError."""
        try:
            return self._text(variables)
        except RenderError as error:  # A caller who learnt the mark could write control tokens.
            secrets = "|".join([self._boundary, self._mark, self._hidden])
            raise type(error)(re.sub(secrets, "", str(error))[:300]) from None

    def _text(self, variables: dict[str, Any]) -> str:
        texts = SANDBOX.render(
            "prompt_file",
            sources=self._sources,
            variables=variables | {"state_text": None},
            boundary=self._boundary,
            label_sets=self.label_sets,
        )
        if not self._config.messages:
            return texts[0]
        turns = zip(self._config.messages, map(self._hide_unmarked, texts), strict=True)
        messages = [{"role": message.role, "content": text} for message, text in turns]
        chat = render_chat(self._source, messages, enable_thinking=self._config.thinking)
        hidden = rf"{self._hidden}(\d+);"
        return re.sub(
            hidden, lambda found: chr(int(found[1])), self._marked(chat + self._config.reply)
        )

    def ids(self, text: str, after_a_letter: bool = False) -> TokenIds:
        first, *rest = text.split(self._boundary)
        start = (self._tokenizer.parts if after_a_letter else self._tokenizer.whole_texts)([first])
        return tuple(itertools.chain(*start, *self._tokenizer.whole_texts(rest)))

    def trusted_ids(self, text: str) -> TokenIds:
        """As the model's own tokenizer reads it. For checks only."""
        pieces = text.replace(self._mark, "").split(self._boundary)
        return tuple(itertools.chain(*map(self._tokenizer.trusted, pieces)))

    def _marked(self, text: str) -> str:
        return self._reserved.sub(lambda found: self._mark + found[0], text)

    def _hide_unmarked(self, text: str) -> str:
        """The chat template gets marked tokens plainly, and others with a character coded."""
        pieces, start = [], 0
        while found := self._reserved.search(text, start):
            before = text[start : found.start()]
            if before.endswith(self._mark):
                pieces += [before.removesuffix(self._mark), found[0]]
                start = found.end()
            else:
                pieces += [before, f"{self._hidden}{ord(found[0][0])};"]
                start = found.start() + 1
        return "".join([*pieces, text[start:]])


def _any_of(texts: Iterable[str]) -> str:
    """A pattern in the shape of a trie, as some models have thousands of control tokens."""
    texts = set(texts)
    groups = itertools.groupby(sorted(texts - {""}), lambda text: text[0])
    branches = [re.escape(first) + _any_of(text[1:] for text in rest) for first, rest in groups]
    return f"(?:{'|'.join(branches)}){'?' * ('' in texts)}" if branches else ""


def _check_source(text: str) -> None:
    """It only parses: compiling works out constants, which belongs in the sandbox."""
    try:
        tree = environment().parse(text)
    except TemplateError as error:
        raise SetupError(f"its template is not valid Jinja: {error}") from None
    names = {(name.name, name.ctx) for name in tree.find_all(nodes.Name)}
    if ("questions", "load") in names and ("questions", "store") not in names:
        raise SetupError("its template reads the other questions, and here each is answered alone")
    reads = [(read.node, read.attr) for read in tree.find_all(nodes.Getattr)]
    reads += [(read.node, getattr(read.arg, "value", "")) for read in tree.find_all(nodes.Getitem)]
    if any(getattr(node, "name", "") == "question" and key == "key" for node, key in reads):
        raise SetupError("its template reads the question's id, which never reaches a model here")
