"""Writes answers and the model's description as protobuf messages."""

import functools
from collections.abc import Sequence

from scorer_service.fits.fit import Fit
from scorer_service.intake import limits
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION
from scorer_service.service.plan import Plan, QuestionPlan
from scorer_service.service.served_model import ServedModel
from scorer_service.v1 import scorer_pb2 as pb


def evaluate_response(
    request: pb.EvaluateRequest, model_id: str, plan: Plan, answers: Sequence[Answer]
) -> pb.EvaluateResponse:
    response = pb.EvaluateResponse(
        model=model_id,
        usage=pb.Usage(input_tokens=plan.input_tokens),
        prompt_format_version=PROMPT_FORMAT_VERSION,
    )
    for question, item, answer in zip(request.questions, plan.questions, answers, strict=True):
        message = response.answers.add(
            id=question.id,
            label_mass=answer.label_mass,
            readout=f"READOUT_{item.reading.name.upper()}",
            fit_method=_method(item.fit) if item.fit else None,
            used_encoder=item.reading.uses_encoder,
            near_miss=str(item.near_miss or ""),
            seen_in_fit=item.seen_in_fit,
        )
        write_answer(message, as_asked(question, item), answer)
        if fit := item.classifier:
            verdict = message.verdict
            verdict.classifier, verdict.version = fit.name, fit.version
            verdict.needs_review, verdict.out_of_scope = answer.needs_review, answer.out_of_scope
        if span := answer.span:
            message.span.CopyFrom(pb.Span(start=span.start, stop=span.stop, field=span.field))
        if request.return_prompt_token_ids and item.reading.views:
            prompt, places = item.reading.views[0]
            message.prompt_token_ids.extend(prompt.token_ids)
            labels = (prompt.labels[places[place]] for place in item.places if places)
            message.label_token_ids.extend(pb.TokenIds(ids=label) for label in labels)
    return response


def as_asked(message: pb.Question, item: QuestionPlan) -> pb.Question:
    """With a classifier's name replaced by its question."""
    return _question(message.id, item.question) if message.HasField("classifier") else message


@functools.lru_cache(256)
def _question(id_: str, question: Question) -> pb.Question:
    message = pb.Question(id=id_, instructions=pb.Content(text=question.instructions))
    texts = [pb.Content(text=option.description) for option in question.options]
    if question.kind is Kind.CHOICE:
        for option, text in zip(question.options, texts, strict=True):
            message.choice.options.add(name=option.name, description=text if text.text else None)
    elif question.kind is Kind.SCORE:
        message.score.levels.extend(texts)
    else:
        message.yes_no.CopyFrom(pb.YesNo(yes=texts[0], no=texts[1]))
    return message


def write_answer(message: pb.Answer, question: pb.Question, answer: Answer) -> None:
    if question.HasField("choice"):
        options = question.choice.options
        message.choice.choice = options[answer.best].name
        message.choice.confidence = answer.confidence
        for option, probability in zip(options, answer.probabilities, strict=True):
            message.choice.probabilities.add(name=option.name, probability=probability)
    elif question.HasField("score"):
        message.score.score = answer.score
        message.score.confidence = answer.confidence
        message.score.probabilities.extend(answer.probabilities)
        message.score.legend.extend(question.score.levels)
    else:
        message.yes_no.yes, message.yes_no.no = answer.probabilities


def read_answer(message: pb.Answer) -> Answer:
    """The reverse, for the commands that are clients."""
    probabilities = {
        "choice": [option.probability for option in message.choice.probabilities],
        "score": list(message.score.probabilities),
        "yes_no": [message.yes_no.yes, message.yes_no.no],
    }
    return Answer(tuple(probabilities[str(message.WhichOneof("kind"))]), message.label_mass)


def _method(fit: Fit) -> str:
    return f"FIT_METHOD_{fit.correction.method.name}"


def models_response(model: ServedModel, with_questions: bool) -> pb.ModelsResponse:
    return pb.ModelsResponse(
        models=[
            pb.Model(
                id=model.id,
                aliases=model.aliases,
                description=model.description,
                release_date=model.loaded_on.isoformat(),
                prompt_format_version=PROMPT_FORMAT_VERSION,
                readout=f"READOUT_{model.evaluator.unfitted_readout.upper()}",
                fits=[
                    pb.Fit(
                        name=fit.name,
                        method=_method(fit),
                        training_rows=len(fit.row_hashes),
                        version=fit.version,
                        question=_question(fit.question_id or fit.name, fit.question)
                        if with_questions and fit.question
                        else None,
                    )
                    for fit in model.evaluator.answerable_fits
                ],
                fingerprint=model.fingerprint,
            )
        ],
        limits=pb.Limits(
            max_request_bytes=limits.MAX_REQUEST_BYTES,
            max_json_depth=limits.MAX_JSON_DEPTH,
            max_questions=limits.MAX_QUESTIONS,
            max_options=limits.MAX_OPTIONS,
            max_levels=limits.MAX_LEVELS,
            max_sequence_tokens=model.evaluator.limits.sequence,
            max_request_tokens=model.evaluator.limits.request,
            max_distinct_tokens=limits.MAX_DISTINCT_TOKENS,
        ),
    )
