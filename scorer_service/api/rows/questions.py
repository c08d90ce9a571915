"""Users' questions and states, checked as a request would be."""

from pathlib import Path
from typing import NamedTuple

from scorer_service.api.asking import state_content
from scorer_service.errors import ScorerError, SetupError
from scorer_service.formats import system_one
from scorer_service.formats.json_bodies import Json, parse_json
from scorer_service.judging.questions import Question
from scorer_service.rpc.requests import read_request, read_state
from scorer_service.v1 import scorer_pb2 as pb


class Checked(NamedTuple):
    sent: pb.Question
    question: Question
    columns: tuple[str, ...] = ()  # Besides its id, the names that its labels' column may have.


def load_questions(path: Path) -> Json:
    """A System One `questions` map."""
    try:
        questions = parse_json(path.read_bytes())
    except ScorerError as refusal:
        raise SetupError(f"{path}: {str(refusal).replace('the body', 'the file')}") from None
    if isinstance(inner := questions.get("questions"), dict) and "type" not in inner:
        questions = inner  # A whole request was given.
    check_questions(questions, str(path))
    return questions


def check_questions(questions: object, where: str = "the questions") -> dict[str, Checked]:
    """By id. Those that are checked already pass through."""
    if isinstance(questions, dict) and {*map(type, questions.values())} == {Checked}:
        return questions
    try:
        message = system_one.to_rpc({"model": "any", "state": "", "questions": questions})
        read = [q for q in read_request(message).questions if isinstance(q, Question)]
    except ScorerError as refusal:
        raise SetupError(f"{where}: {refusal}") from None
    return {sent.id: Checked(sent, q) for sent, q in zip(message.questions, read, strict=True)}


def check_state(state: object, where: str) -> tuple[pb.Content, str]:
    """As it is sent, and as the model reads it."""
    try:
        content = state_content(state)
        return content, read_state(content)
    except ScorerError as refusal:
        raise SetupError(f"{where}: {refusal}") from None
