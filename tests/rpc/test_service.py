"""The gRPC contract, through pytest-grpc's channel and stub."""

import json
import math
import tracemalloc

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from scorer_service.access.gate import Gate
from scorer_service.errors import Reason, SetupError
from scorer_service.judging.budget import TokenLimits
from scorer_service.judging.questions import Kind
from scorer_service.rpc.server import serving
from scorer_service.rpc.status import CODES
from scorer_service.service.evaluator import Temperatures
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb
from scorer_service.v1.scorer_pb2_grpc import ScorerServiceStub
from tests.bodies import ROOT, rpc, rpc_choice
from tests.servers import (
    AUTH,
    KEY,
    MODEL,
    altered,
    failure,
    in_background,
    reason_and_field,
    running,
)

LEVELS = {"score": {"levels": [{"text": "low"}, {"json": '{"z": 1, "a": [2.0]}'}]}}
YES_NO = {"yes_no": {"yes": {"text": "It is late"}}}


@pytest.fixture(scope="module")
def grpc_server(real):
    return real


@pytest.fixture(scope="module")
def grpc_addr(grpc_server):
    return grpc_server.target


@pytest.fixture(scope="module")
def grpc_stub_cls():
    return ScorerServiceStub


def test_three_kinds_of_question(grpc_stub):
    response = grpc_stub.Evaluate(rpc(rpc_choice("b", "a"), YES_NO, LEVELS), metadata=AUTH)
    choice, yes_no, score = response.answers
    assert (response.model, response.prompt_format_version) == (MODEL, 1)
    assert [answer.id for answer in response.answers] == ["q0", "q1", "q2"]
    assert [option.name for option in choice.choice.probabilities] == ["b", "a"]
    assert yes_no.yes_no.yes + yes_no.yes_no.no == pytest.approx(1)
    assert score.score.score == pytest.approx(score.score.probabilities[1])
    assert score.score.legend[1].json == '{"z": 1, "a": [2.0]}'
    assert all(0 < a.label_mass <= 1 and not a.prompt_token_ids for a in response.answers)


def test_models_reports_the_limits(grpc_stub):
    response = grpc_stub.Models(pb.ModelsRequest(), metadata=AUTH)
    assert response.models[0].id == MODEL
    assert "jev-latest" in response.models[0].aliases
    assert response.limits == pb.Limits(
        max_request_bytes=2 * 2**20,
        max_json_depth=64,
        max_questions=1024,
        max_options=255,
        max_levels=10,
        max_sequence_tokens=8192,
        max_request_tokens=33_554_432,
        max_distinct_tokens=1_048_576,
    )


def test_health_and_reflection_need_no_key(grpc_stub, grpc_channel):
    assert grpc_stub.Health(pb.HealthRequest()) == pb.HealthResponse(serving=True, model=MODEL)
    for service in ("", "scorer_service.v1.ScorerService"):
        request = health_pb2.HealthCheckRequest(service=service)
        status = health_pb2_grpc.HealthStub(grpc_channel).Check(request).status
        assert status == health_pb2.HealthCheckResponse.SERVING
    listed = ProtoReflectionDescriptorDatabase(grpc_channel).get_services()
    assert {"scorer_service.v1.ScorerService", "grpc.health.v1.Health"} <= set(listed)


@pytest.mark.parametrize("header", [None, "", "Bearer", "Bearer wrong", f"Basic {KEY}", KEY])
def test_calls_need_the_key(grpc_stub, header):
    metadata = () if header is None else (("authorization", header),)
    for call, request in ((grpc_stub.Evaluate, rpc()), (grpc_stub.Models, pb.ModelsRequest())):
        assert failure(call, request, metadata=metadata).code() is grpc.StatusCode.UNAUTHENTICATED


def nested(depth):
    return {"json": "[" * depth + "]" * depth}


@pytest.mark.parametrize(
    ("message", "field", "words"),
    [
        (rpc(state={}), "state", "needs text or json"),
        (rpc(state={"json": "{"}), "state", "not valid JSON"),
        (rpc(state={"json": '{"a": 1, "a": 2}'}), "state", 'duplicate key "a"'),
        (rpc(state={"json": "[NaN]"}), "state", "not valid JSON"),
        (rpc(state={"json": "[1e999]"}), "state", "not valid JSON"),
        (rpc(state={"json": '["\\ud800"]'}), "state", "not valid JSON"),
        (rpc(state={"json": "3"}), "state", "object or an array"),
        (rpc(state=nested(65)), "state", "64"),
        (rpc(state=nested(5000)), "state", "64"),
        (rpc(questions=[]), "questions", "1 to 1024"),
        (rpc(*[YES_NO] * 1025), "questions", "1 to 1024"),
        (rpc(YES_NO, YES_NO | {"id": "q0"}), "questions[1].id", "twice"),
        (rpc({}), "questions[0]", "needs one of"),
        (rpc({"yes_no": {}}), "questions[0]", "asks nothing"),
        (rpc(rpc_choice()), "questions[0].choice.options", "1 to 255"),
        (rpc(rpc_choice(*map(str, range(256)))), "questions[0].choice.options", "1 to 255"),
        (rpc(rpc_choice(*["語" * 9000] * 2)), "questions[0].choice.options[1].name", "twice"),
        (rpc({"score": {"levels": [{"text": "x"}] * 11}}), "questions[0].score.levels", "1 to 10"),
        (rpc({"score": {"levels": [{}]}}), "questions[0].score.levels[0]", "needs text"),
        (rpc(readout="READOUT_HEAD"), "readout", "READOUT_PLAIN"),
        (rpc(temperature=0), "temperature", "above 0"),
        (rpc(temperature="NaN"), "temperature", "finite"),
        (rpc(temperature="Infinity"), "temperature", "finite"),
        (rpc(prompt_format_version=0), "prompt_format_version", "must be 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_field(scripted, message, field, words):
    error = failure(scripted.evaluate, message)
    assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert reason_and_field(error) == ("INVALID_REQUEST", field)
    assert words in error.details()
    assert not scripted.engine.prompts


def test_input_at_each_limit_is_answered(scripted):
    assert scripted.evaluate(rpc(state=nested(64))).answers
    assert len(scripted.evaluate(rpc(*[YES_NO] * 1024)).answers) == 1024


def test_other_refusals_have_their_own_reasons(scripted, grpc_channel):
    unknown = failure(scripted.evaluate, rpc(model="gpt"))
    assert (unknown.code(), reason_and_field(unknown)[0]) == (
        CODES["UNKNOWN_MODEL"],
        "UNKNOWN_MODEL",
    )
    large = failure(scripted.evaluate, rpc(state={"text": "x" * 5 * 2**20}))
    assert reason_and_field(large)[0] == "REQUEST_TOO_LARGE"
    raw = grpc_channel.unary_unary("/scorer_service.v1.ScorerService/Evaluate")
    assert reason_and_field(failure(raw, b"\xff\xff", metadata=AUTH))[0] == "INVALID_REQUEST"


def test_token_limits_are_exact(model, scripted):
    tokens = scripted.evaluate(rpc(YES_NO)).usage.input_tokens
    limits = TokenLimits(sequence=tokens, request=2 * tokens)
    with running(altered(model, engine=scripted.engine, limits=limits)) as service:
        assert service.evaluate(rpc(YES_NO, YES_NO)).usage.input_tokens == 2 * tokens
        longer = failure(service.evaluate, rpc(YES_NO, state={"text": "The old bus is late."}))
        more = failure(service.evaluate, rpc(YES_NO, YES_NO, YES_NO))
    assert reason_and_field(longer) == ("TOO_MANY_TOKENS", "questions[0]")
    assert f"has {tokens + 1} tokens" in longer.details()
    assert longer.details().endswith(str(tokens))
    assert reason_and_field(more) == ("TOO_MANY_TOKENS", "questions")


def test_refusing_does_not_copy_the_state_for_each_question(scripted):
    request = rpc(*[YES_NO] * 1024, state={"text": "word " * 8000})
    tracemalloc.start()
    error = failure(scripted.evaluate, request)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reason_and_field(error)[0] == "TOO_MANY_TOKENS"
    assert peak < 8000 * 1024  # An eighth of what the copies would take.


def test_the_prompt_holds_json_as_readable_text_and_no_id(scripted, tokenizer):
    state = json.dumps([{"role": "admin", "z": "返金してください", "a": 2**53 + 1}], indent=4)
    scripted.evaluate(rpc(YES_NO | {"id": "secret-id"}, state={"json": state}))
    text = tokenizer.decode(scripted.engine.prompts[0].token_ids)
    assert '[{"role": "admin", "z": "返金してください", "a": 9007199254740993}]' in text
    assert "secret-id" not in text


def test_a_tie_goes_to_the_option_listed_first(scripted):
    assert scripted.evaluate(rpc(rpc_choice("z", "a", "m"))).answers[0].choice.choice == "z"


def test_the_request_temperature_multiplies_the_servers_and_spares_label_mass(model, scripted):
    scripted.engine.scores = lambda prompt: [math.log(0.64), math.log(0.01)]
    with running(
        altered(model, engine=scripted.engine, temperatures=Temperatures(1, {Kind.CHOICE: 3}))
    ) as service:
        choice, yes_no = service.evaluate(rpc(rpc_choice("a", "b"), YES_NO, temperature=2)).answers
    assert choice.choice.probabilities[0].probability == pytest.approx(2 / 3)
    assert yes_no.yes_no.yes == pytest.approx(8 / 9)
    assert (choice.label_mass, yes_no.label_mass) == pytest.approx((0.65, 0.65))


def test_an_unexpected_fault_leaks_no_text(scripted, caplog):
    secret = "private " + "words"
    scripted.engine.fail_with(KeyError(secret))
    error = failure(scripted.evaluate, rpc())
    assert reason_and_field(error)[0] == "INTERNAL"
    assert "KeyError" in caplog.text
    assert secret not in error.details() + caplog.text


def test_a_second_server_cannot_share_the_port(model, real):
    second = serving(model, Gate(KEY), Settings(grpc_port=real.target.split(":")[1]))
    with pytest.raises(SetupError, match="in use"), in_background(second):
        pass


def test_every_reason_has_its_documented_code():
    lines = (ROOT / "proto/scorer_service/v1/scorer.proto").read_text().splitlines()
    documented = {tuple(line.split()[1:3]) for line in lines}
    assert {(reason, CODES[reason].name) for reason in Reason} <= documented
