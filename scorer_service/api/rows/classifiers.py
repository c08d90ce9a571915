"""What classifiers ask, so that labels can be read for them without a file of questions."""

from collections import Counter
from collections.abc import Sequence

from scorer_service.api.rows.entries import without_version
from scorer_service.api.rows.questions import Checked
from scorer_service.api.session import Session
from scorer_service.formats.json_bodies import from_content
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.judging.wording import NO, YES
from scorer_service.rpc.requests import read_question
from scorer_service.tables.table import cell_text
from scorer_service.v1 import scorer_pb2 as pb


def classifier_questions(session: Session, names: Sequence[str]) -> dict[str, Checked]:
    """Under the keys that `ask` gives their answers. Raises NotFound for an unknown one."""
    served = (fit for model in session.models().models for fit in model.fits)
    live = {fit.name: fit for fit in served if fit.HasField("question")}
    uses, found = Counter(map(without_version, names)), {}
    for name in names:
        fit = live.get(name) or live.get(without_version(name))
        bare = fit.name if fit else without_version(name)
        sent = pb.Question(id=bare if uses[bare] == 1 else name, classifier=name)
        if fit and name in (fit.name, f"{fit.name}@{fit.version}"):
            sent.MergeFrom(fit.question)
            sent.id, question = bare if uses[bare] == 1 else name, read_question(sent, name)
            assert isinstance(question, Question)
        else:  # Only live versions are listed, and another can have other options.
            request = pb.EvaluateRequest(state=pb.Content(text="-"), questions=[sent])
            question = question_behind(session.evaluate(request).result().answers[0])
        found[sent.id] = Checked(sent, question, (bare, *([fit.question.id] if fit else [])))
    return found


def question_behind(answer: pb.Answer) -> Question:
    """As far as its answer tells: the type and the options, in their order."""
    options = [Option(option.name, "") for option in answer.choice.probabilities]
    options += [Option("", cell_text(from_content(level))) for level in answer.score.legend]
    sides = Option(YES, ""), Option(NO, "")
    return Question(Kind(str(answer.WhichOneof("kind"))), "", tuple(options) or sides)
