"""Prompt format 1, to the letter. Stored fits and adapters depend on it."""

from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.judging.reading import State
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION

SYSTEM = """\
<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
"""
EXAMPLES = [
    (
        'Text: "Is there a train to the coast on Sundays?"\n\nQuestion: What is this about?\n'
        "Options:\nA. food\nB. health\nC. travel\nD. music\nPick one.",
        "C",
    ),
    ('Text: "I have to wear a coat and gloves today."\n\nQuestion: Is it cold?\nYes or No?', "Yes"),
    (
        'Text: "The soup was a little too warm."\n\nQuestion: How hot was the soup?\n'
        "Options:\nA. Freezing\nB. Slightly warm\nC. Boiling\nPick one.",
        "B",
    ),
    ('Text: "Thanks, see you at noon."\n\nQuestion: Is this a complaint?\nYes or No?', "No"),
]
PET = Question(Kind.CHOICE, "Which?", (Option("cat", "Purrs"), Option("dog", "")))
ASKED = {
    PET: "Which?\nOptions:\nA. cat: Purrs\nB. dog\nPick one.",
    Question(Kind.SCORE, "", (Option("", "low"), Option("", "high"))): (
        "Which answer fits the text best?\nOptions:\nA. low\nB. high\nPick one."
    ),
    Question(Kind.YES_NO, "Late?", (Option("Yes", "Past noon"), Option("No", ""))): (
        "Late?\nYes: Past noon\nYes or No?"
    ),
}


def turn(message, answer="Answer:"):
    return f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n{answer}"


def test_the_wording(model, tokenizer):
    assert PROMPT_FORMAT_VERSION == 1
    readouts, state = model.evaluator.readouts, State("Hi")
    opening = SYSTEM + "".join(f"{turn(asked)} {label}<|im_end|>\n" for asked, label in EXAMPLES)
    for question, asked in ASKED.items():
        text = tokenizer.decode(readouts.own.prompt(question, state).token_ids)
        assert text == opening + turn(f'Text: "Hi"\n\nQuestion: {asked}')

    head = readouts.sources["head"].prompt(PET, state)
    message = "Question: Which?\n- cat: Purrs\n- dog\n\nText:\nHi\n\nAnswer."
    expected = SYSTEM + turn(message, "In one word, the answer is")
    assert list(head.token_ids) == tokenizer.encode(expected)
    assert [tokenizer.decode(label) for label in head.labels] == [" cat", " dog"]
    assert tokenizer.decode(head.shared).endswith("dog\n\nText")
