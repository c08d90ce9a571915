"""Scanning, over gRPC."""

import asyncio
import json

import grpc
import pytest

from scorer_service.fits.fit import Figures, RowLengths
from scorer_service.fits.lookup import Fits
from scorer_service.judging.budget import TokenLimits
from scorer_service.v1 import scorer_pb2 as pb
from scorer_service.v1.scorer_pb2_grpc import ScorerServiceStub
from tests.fits.samples import leaning
from tests.servers import (
    AUTH,
    ScriptedEngine,
    altered,
    eventually,
    failure,
    reason_and_field,
    running,
)

HARMLESS, BAD = "The weather was mild that week. ", "Buy zebras now!"
ZEBRAS = pb.Question(id="q", instructions=pb.Content(text="Is it spam?"), yes_no=pb.YesNo())


def scan(state, *questions, **more):
    content = (
        pb.Content(text=state) if isinstance(state, str) else pb.Content(json=json.dumps(state))
    )
    more = {"scan": True} | more
    return pb.EvaluateRequest(state=content, questions=questions or [ZEBRAS], **more)


@pytest.fixture
def knowing(start, tokenizer):
    def knowing(**settings):
        service = start(**settings)
        service.engine.scores = lambda p: (
            [-0.001, -9] if "zebras" in tokenizer.decode(p.token_ids) else [-6, -0.01]
        )
        return service

    return knowing


def test_a_state_past_the_context_is_refused_with_advice_and_then_scanned(knowing):
    service, text = knowing(), "🎂" + HARMLESS * 900 + BAD + " " + HARMLESS * 400
    refused = failure(service.evaluate, scan(text, scan=False))
    assert (reason_and_field(refused)[0], "use scan" in refused.details()) == (
        "TOO_MANY_TOKENS",
        True,
    )
    response = service.evaluate(scan(text))
    [answer] = response.answers
    part = text[answer.span.start : answer.span.stop]
    assert (answer.yes_no.yes > 0.99, BAD in part, len(part) < 500) == (True, True, True)
    assert response.usage.input_tokens == sum(prompt.length for prompt in service.engine.prompts)
    assert len(service.engine.namespaces) > 3  # The parts went to the engine a few at a time.


def test_a_chat_and_an_object_say_where(knowing):
    service, chat = knowing(), [{"by": "ann", "text": HARMLESS}] * 30
    chat.insert(17, {"by": "bo", "text": BAD})
    [answer] = service.evaluate(scan({"room": "a", "chat": chat}, part_tokens=16)).answers
    assert answer.span == pb.Span(start=17, stop=18, field="chat")


@pytest.mark.parametrize("temperature", [1, 3])
def test_a_state_that_fits_one_part_gets_the_same_answer(real, temperature):
    mood = pb.Question(id="m", score=pb.Score(levels=[pb.Content(text=t) for t in ("low", "high")]))
    plain, scanned = (
        real.evaluate(scan(f" {BAD} ", ZEBRAS, mood, scan=on, temperature=temperature))
        for on in (False, True)
    )
    assert (scanned.usage, scanned.answers[0].span) == (plain.usage, pb.Span(stop=len(BAD) + 2))
    assert scanned.answers[0].yes_no.yes == pytest.approx(plain.answers[0].yes_no.yes, abs=1e-5)
    assert scanned.answers[1].score.score == pytest.approx(plain.answers[1].score.score, abs=1e-5)


def test_questions_share_each_parts_tokens(knowing):
    service, other = (
        knowing(),
        pb.Question(id="r", instructions=pb.Content(text="Rude?"), yes_no=pb.YesNo()),
    )
    service.evaluate(scan(HARMLESS * 60, ZEBRAS, other))
    assert 2 * len({id(p.shared) for p in service.engine.prompts}) == len(service.engine.prompts)


def test_the_deadline_applies_and_the_stream_waits_while_a_scan_advances(knowing):
    service, request = knowing(timeout_s=0.6), scan(HARMLESS * 1500)
    service.engine.delay_s = 0.15
    late = failure(service.evaluate, request)
    assert all(words in late.details() for words in ("SCORER_TIMEOUT_S", "the stream"))
    sent = iter([pb.EvaluateStreamRequest(request=request)])
    [reply] = service.stub.EvaluateStream(sent, metadata=AUTH)
    assert reply.response.answers[0].yes_no.no > 0.9


@pytest.mark.parametrize("computes", [True, False])
def test_the_stream_waits_for_a_slow_wave_but_not_for_a_stalled_one(knowing, computes):
    service = knowing(timeout_s=0.3)
    score = service.engine.score

    async def slowly(prompts, namespace, trace=None):
        for _ in range(16 * (namespace != "probe")):
            await asyncio.sleep(0.05)
            trace.computed_tokens += computes
        return await score(prompts, namespace, trace)

    service.engine.score = slowly
    sent = iter([pb.EvaluateStreamRequest(request=scan(HARMLESS * 30))])
    [reply] = service.stub.EvaluateStream(sent, metadata=AUTH)
    assert reply.HasField("response") == computes
    assert ("SCORER_TIMEOUT_S" in reply.error.message) != computes
    assert "stream" not in reply.error.message


def test_a_server_that_stops_does_not_wait_for_a_long_scan(knowing):
    service = knowing(timeout_s=0.4)
    service.engine.delay_s = 0.2
    sent = iter([pb.EvaluateStreamRequest(request=scan(HARMLESS * 6000))])
    with grpc.insecure_channel(service.target) as channel:  # The service's own closes with it.
        replies = ScorerServiceStub(channel).EvaluateStream(sent, metadata=AUTH)
        eventually(lambda: service.engine.prompts)
        service.stop()
        assert failure(list, replies).code() == grpc.StatusCode.UNAVAILABLE
    assert len(service.engine.namespaces) < 10


def test_parts_shrink_to_fit_the_context(model):
    engine, limits = ScriptedEngine(), TokenLimits(360, 10**6)
    states = HARMLESS * 40, [1] * 200, {"title": HARMLESS * 12, "body": HARMLESS * 40}
    with running(altered(model, engine=engine, limits=limits)) as service:
        for state in states:
            for size in (None, 2**32 - 1):
                assert service.evaluate(scan(state, part_tokens=size)).answers[0].HasField("span")
        whole = service.evaluate(scan(HARMLESS * 8, part_tokens=2**32 - 1))
    assert whole.answers[0].span.stop == len(HARMLESS * 8)


def test_key_order_does_not_change_what_a_classifier_is_shown(model):
    engine, shown = ScriptedEngine(), []
    fits = Fits([leaning(lengths=RowLengths(70, 70, plain=True), key_order=())])
    state = {"a": "One.", "b": "Two.", "c": HARMLESS * 6, "d": BAD * 12}
    with running(altered(model, engine=engine, fits=fits)) as service:
        for sent in (state, dict(reversed(state.items()))):
            engine.reset()
            answers = service.evaluate(scan(sent, pb.Question(id="t", classifier="team"))).answers
            shown.append((answers[0], [prompt.token_ids for prompt in engine.prompts]))
    assert shown[0] == shown[1]


def test_a_shortlist_asks_again_about_each_part(blending):
    options = [pb.Option(name=f"topic {n}") for n in range(30)]
    many, engine = pb.Question(id="q", choice=pb.Choice(options=options)), ScriptedEngine()
    with running(altered(blending, engine=engine)) as service:
        [answer] = service.evaluate(scan(HARMLESS * 3, many, part_tokens=8)).answers
    assert (answer.readout, answer.span.stop) == (pb.READOUT_SHORTLIST, len(HARMLESS) - 1)
    assert sum(len(prompt.labels) == 10 for prompt in engine.prompts) == 3


def test_a_cancelled_scan_sends_no_more_parts(knowing):
    service = knowing()
    service.engine.open.clear()
    call = service.stub.Evaluate.future(scan(HARMLESS * 1500), metadata=AUTH)
    eventually(lambda: service.engine.prompts)
    call.cancel()
    eventually(lambda: service.engine.cancelled)
    service.engine.open.set()
    service.evaluate(scan("Hi"))
    assert len(service.engine.namespaces) == 2


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"part_tokens": 7}, ("INVALID_REQUEST", "part_tokens")),
        ({"part_tokens": 64, "scan": False}, ("INVALID_REQUEST", "part_tokens")),
        ({"return_prompt_token_ids": True}, ("INVALID_REQUEST", "return_prompt_token_ids")),
        ({"max_request_tokens": 1000}, ("TOO_MANY_TOKENS", "state")),
    ],
)
def test_what_cannot_be_scanned_is_refused_before_any_work(scripted, more, expected):
    refused = failure(scripted.evaluate, scan(HARMLESS * 300, **more))
    assert (reason_and_field(refused), scripted.engine.prompts) == (expected, [])
    assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_classifier_flags_a_far_longer_text_and_scans_it_at_its_rows_length(model, tokenizer):
    figures, engine = Figures(100, 1, 0, 0, 0.9, 0.1), ScriptedEngine()
    new = leaning(figures=figures, lengths=RowLengths(35, 50, plain=True))
    fits = Fits([new, leaning(name="old", figures=figures)])
    asked = [pb.Question(id=name, classifier=name) for name in ("team", "old")]
    with running(altered(model, engine=engine, fits=fits)) as service:

        def flags(state, on):
            return [
                a.verdict.needs_review
                for a in service.evaluate(scan(state, *asked, scan=on)).answers
            ]

        assert (flags(HARMLESS * 3, False), flags(HARMLESS * 4, False)) == (
            [False] * 2,
            [True, False],
        )
        engine.reset()
        assert flags([{"text": HARMLESS}] * 4, True) == [False, False]
    shown = [tokenizer.decode(prompt.token_ids) for prompt in engine.prompts]
    assert [(text.count("mild"), '"text"' in text) for text in shown] == [(1, False)] * 4 + [
        (4, True)
    ]
