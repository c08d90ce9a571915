"""The vLLM engine: faults against a local stand-in, and agreement against the real thing."""

import asyncio
import contextlib
import math
import os

import numpy as np
import pytest
from aiohttp import web

from benchmarks.processes import free_port, vllm_server
from rest_bridge.listener import listening
from scorer_service.engine.contract import Prompt
from scorer_service.engine.vllm import VllmEngine
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Correction, Fit, Method
from scorer_service.fits.folder import Folder
from scorer_service.formats import system_one
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.rpc.responses import read_answer
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb
from tests.bodies import ROOT, TICKET, decisions, rpc, rpc_choice
from tests.processes import invoke
from tests.servers import AUTH, MODEL, eventually, in_background, running


def log_prob(prompt, token):
    """Depends on the token before, so that a wrong prefix shows."""
    return -1 - (prompt[-1] * 7 + token) % 11 / 3


class StandIn:
    """Speaks the part of vLLM's API that the engine uses."""

    def __init__(self, tokenizer):
        self.root, self.encode, self.value = MODEL, tokenizer.encode, log_prob
        self.status, self.delay_s, self.bodies = lambda prompt: 200, 0, []
        self.running = self.most_running = 0

    def app(self):
        app = web.Application()
        app.router.add_get("/v1/models", self.models)
        app.add_routes(
            [web.post("/tokenize", self.tokenize), web.post("/v1/completions", self.complete)]
        )
        return app

    async def models(self, request):
        status = 200 if request.headers.get("Authorization") == "Bearer theirs" else 401
        listed = [{"id": "alias", "root": self.root, "max_model_len": 4096}]
        return web.json_response({"data": listed}, status=status)

    async def tokenize(self, request):
        return web.json_response({"tokens": self.encode((await request.json())["prompt"])})

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await asyncio.sleep(self.delay_s)
        finally:
            self.running -= 1
        assert (body["model"], len(body["logprob_token_ids"]) <= 128) == ("alias", True)
        values = {f"token_id:{t}": self.value(body["prompt"], t) for t in body["logprob_token_ids"]}
        top = {name: value for name, value in values.items() if value != "absent"}
        return web.json_response(
            {"choices": [{"logprobs": {"top_logprobs": [top]}}]}, status=self.status(body["prompt"])
        )


@pytest.fixture
def upstream(tokenizer):
    stand_in = StandIn(tokenizer)
    with contextlib.ExitStack() as stand_in.stack:
        port = stand_in.stack.enter_context(
            in_background(listening(stand_in.app(), "127.0.0.1", 0))
        )
        stand_in.settings = {
            "engine": "vllm",
            "vllm_url": f"http://127.0.0.1:{port}/v1",
            "vllm_api_key": "theirs",
            "vllm_concurrency": 4,
            "readout": "plain",
        }
        yield stand_in


@contextlib.contextmanager
def serving_from(given, **settings):
    model = load_model(Settings(**given))
    with running(model, owned=True, **settings) as service:
        yield service


def test_255_options_are_joint_probabilities_with_bounded_concurrency(upstream):
    upstream.delay_s = 0.02
    with serving_from(upstream.settings) as service:
        request = rpc(rpc_choice(*map(str, range(255))), return_prompt_token_ids=True)
        [answer] = service.evaluate(request).answers
        assert service.http.get("/health").json()["model"] == MODEL
    prompt = list(answer.prompt_token_ids)
    joint = np.exp(
        [
            sum(log_prob(prompt + label.ids[:n], token) for n, token in enumerate(label.ids))
            for label in answer.label_token_ids
        ]
    )
    assert read_answer(answer).probabilities == pytest.approx(joint / joint.sum())
    assert answer.label_mass == pytest.approx(joint.sum())
    assert upstream.most_running == 4


def test_names_are_read_through_vllm_too(upstream):
    with serving_from(upstream.settings | {"readout": "names", "encoder": "none"}) as service:
        [answer] = service.evaluate(rpc(rpc_choice("red car", "red bus", "van"))).answers
    assert answer.readout == pb.READOUT_NAMES
    assert [len(body["logprob_token_ids"]) for body in upstream.bodies[-2:]] == [2, 2]


def test_the_namespace_is_the_cache_salt_and_long_lists_of_ids_are_split(upstream):
    async def score():
        engine = VllmEngine(upstream.settings["vllm_url"], "theirs", 4, "alias")
        async with contextlib.aclosing(engine):
            return await engine.score([Prompt((), (5,), tuple((t,) for t in range(300)))], "team-a")

    assert asyncio.run(score())[0].log_probs == tuple(log_prob([5], t) for t in range(300))
    assert [body["cache_salt"] for body in upstream.bodies] == ["team-a"] * 3


def test_faults_are_errors_and_never_guesses(upstream):
    def status():
        return service.http.post("/v1/decisions", json=decisions()).status_code

    with serving_from(upstream.settings, timeout_s=1) as service:
        assert status() == 200
        asked = upstream.bodies[-1]["prompt"]
        for bad in ("absent", None, math.nan, -math.inf, -9999.0, 12.5, "-1"):
            upstream.value = lambda prompt, token, bad=bad: bad if prompt == asked else -1
            assert status() == 502, bad
        upstream.value = log_prob
        for theirs, ours in ((500, 502), (400, 502), (503, 503), (504, 504)):
            upstream.status = lambda prompt, theirs=theirs: theirs if prompt == asked else 200
            assert status() == ours
        upstream.delay_s = 2
        assert status() == 504
        upstream.stack.close()
        assert status() == 503
        eventually(lambda: service.http.get("/health").status_code == 503)


def test_cancelling_reaches_the_upstream_and_sends_nothing_more(upstream):
    with serving_from(upstream.settings) as service:
        upstream.delay_s, before = 60, len(upstream.bodies)
        call = service.stub.Evaluate.future(rpc(rpc_choice(*map(str, range(255)))), metadata=AUTH)
        eventually(lambda: upstream.running == 4)
        call.cancel()
        eventually(lambda: upstream.running == 0)
    assert len(upstream.bodies) == before + 4


@pytest.mark.parametrize(
    ("fault", "settings", "words"),
    [
        ({"root": "other/model"}, {"model": MODEL}, "vLLM serves other/model"),
        ({"encode": lambda text: [1, 2, 3]}, {}, "tokenizer is not"),
        ({"value": lambda prompt, token: "absent" if token else -1}, {}, "logprob_token_ids"),
        ({}, {"vllm_api_key": "wrong"}, "status 401"),
        ({}, {"vllm_url": None}, "needs SCORER_VLLM_URL"),
        ({}, {"adapter": "folder"}, "merged weights"),
    ],
)
def test_a_mismatch_stops_the_start(upstream, fault, settings, words):
    vars(upstream).update(fault)
    with pytest.raises(SetupError, match=words):
        load_model(Settings(**upstream.settings | settings))


def test_a_head_is_refused(upstream, model, tmp_path):
    question = Question(Kind.CHOICE, "Which?", (Option("a", ""), Option("b", "")))
    head = Correction(Method.HEAD, 1, np.zeros(2), np.zeros((2, 576)))
    with Folder.editing(tmp_path) as folder:
        folder.add(
            Fit("team", Kind.CHOICE, question, ("state_taps",), head, model.basis), live=True
        )
    with pytest.raises(SetupError, match=r"team@1 is a head.*hidden states"):
        load_model(Settings(**upstream.settings, fits=tmp_path))


def test_fit_makes_what_vllm_can_serve(upstream, tmp_path, monkeypatch):
    monkeypatch.setattr("scorer_service.quality.search.FEWEST_ROWS_TO_TUNE", 1000)  # It is slow.
    support = ROOT / "examples/support"
    arguments = support / "messages.csv", "--questions", support / "questions.json"
    result = invoke(tmp_path, "fit", *arguments, "--out", tmp_path / "fits", **upstream.settings)
    assert result.exit_code == 0, result.output
    [fit] = load_model(Settings(**upstream.settings, fits=tmp_path / "fits")).evaluator.fits
    assert fit.inputs == ("encoder",)  # vLLM gives no hidden states, but the encoder runs here.


@pytest.mark.vllm
def test_a_real_vllm_agrees_with_the_local_engine(real):
    port = free_port()
    settings = {"engine": "vllm", "vllm_url": f"http://127.0.0.1:{port}", "readout": "plain"}
    wide = [rpc_choice(*(f"item {n}" for n in range(count))) for count in (26, 77, 255)]
    with (
        vllm_server(os.environ["VLLM_PYTHON"], MODEL, "float32", port),
        serving_from(settings) as remote,
    ):
        gaps = [
            np.subtract([*a.probabilities, a.label_mass], [*b.probabilities, b.label_mass])
            for request in (system_one.to_rpc(TICKET), rpc(*wide))
            for a, b in zip(
                *(map(read_answer, s.evaluate(request).answers) for s in (real, remote)),
                strict=True,
            )
        ]
    print("largest difference:", largest := max(np.abs(gap).max() for gap in gaps))
    assert largest < 1e-4
