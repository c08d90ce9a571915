"""A fine-tuned encoder: how it is made, chosen, stored and served."""

import asyncio
import contextlib
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModel, AutoTokenizer

from scorer_service.engine import encoder_tuning
from scorer_service.engine.contract import Lesson, PromptResult
from scorer_service.errors import SetupError
from scorer_service.fits.fit import TUNED
from scorer_service.fits.folder import Folder
from scorer_service.fits.registry import Registry
from scorer_service.judging.catalogue import Readouts
from scorer_service.judging.questions import Kind, Request
from scorer_service.models.encoder import load_encoder
from scorer_service.quality import search
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import Fitter
from scorer_service.quality.observer import Observer
from scorer_service.quality.progress import no_progress
from scorer_service.quality.thresholds import Aim
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.fits.samples import leaning, store
from tests.quality.test_fitting import ROWS, TEAM, TEAMS
from tests.quality.test_metrics import question
from tests.servers import ScriptedEngine, altered

# A frozen encoder keeps the topic of a text, and next to nothing of its last mark.
MARK = question(Kind.CHOICE, "a comma", "a colon")
MARKED = [
    Example(n, "mark", " ".join(text.split()[:5]) + ",:"[n % 2], MARK, n % 2)
    for n, (text, _) in enumerate(ROWS)
]


@pytest.fixture(scope="module")
def small(blending, tmp_path_factory):
    """A folder with the default encoder's first two layers, and a model that has loaded it."""
    folder = tmp_path_factory.mktemp("encoder")
    AutoModel.from_pretrained(Settings().encoder, num_hidden_layers=2).save_pretrained(folder)
    AutoTokenizer.from_pretrained(Settings().encoder).save_pretrained(folder)
    encoder, old = load_encoder(str(folder), torch.device("cpu"), None, False), blending
    readouts = Readouts(
        old.evaluator.readouts.own, old.evaluator.readouts.traits._replace(layers=0), encoder
    )
    served = altered(old, engine=ScriptedEngine(), readouts=readouts, readout="plain")
    return replace(
        served, basis=replace(old.basis, encoder=str(folder), encoder_digest=encoder.digest)
    )


def fit(served, examples, progress=no_progress):
    fitter = Fitter(served.evaluator, served.basis, examples, Aim())
    return asyncio.run(fitter.fit(progress))[0], fitter.notes


def tune(encoder, texts):
    windows = encoder.windows_of_each(texts)
    lesson = Lesson(windows, [w[0] for w in windows[:2]], np.eye(2)[np.arange(len(texts)) % 2])
    return asyncio.run(encoder.tuner.tune(lesson, lambda _: None))


def test_a_tuned_encoder_wins_where_it_helps_and_is_served_without_a_language_model(
    small, tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "FEWEST_ROWS_TO_TUNE", 50)
    monkeypatch.setattr(encoder_tuning, "LEARNING_RATE", 5e-4)  # Two layers learn slowly.
    fitted, _ = fit(small, MARKED[:70])
    assert (fitted.fit.inputs, fitted.after.accuracy > 0.9) == ((TUNED,), True)
    store(tmp_path, fitted.fit)
    served = load_model(Settings(model="none", fits=tmp_path, encoder=small.basis.encoder))

    async def answers(texts):
        async with served.running():
            plans = (served.evaluator.plan(Request(text, ("mark",))) for text in texts)
            return [(await served.evaluator.score(plan, ""))[0] for plan in plans]

    *found, other = asyncio.run(answers([e.state for e in MARKED[70:]] + ["ขอใบเสร็จ:"]))
    assert np.mean([a.best == e.label for a, e in zip(found, MARKED[70:], strict=True)]) > 0.9
    assert other.out_of_scope


def test_a_device_that_fills_up_in_the_last_tuning_leaves_the_next_best(small, monkeypatch):
    monkeypatch.setattr(search, "FEWEST_ROWS_TO_TUNE", 50)
    monkeypatch.setattr(search, "ENOUGH_HELD_OUT_ROWS", 10)
    monkeypatch.setattr(encoder_tuning, "LEARNING_RATE", 5e-4)
    tuner, pick = small.evaluator.readouts.encoder.tuner, search.selection.pick

    def tuned_if_offered(trials):
        return pick([trial for trial in trials if TUNED in trial.candidate.inputs] or trials)

    async def tune_some(lesson, advance, tune=tuner.tune):
        if len(lesson.texts) == 70:
            raise MemoryError
        return await tune(lesson, advance)

    monkeypatch.setattr(tuner, "tune", tune_some)
    monkeypatch.setattr(search.selection, "pick", tuned_if_offered)
    fitted, notes = fit(small, MARKED[:70])
    assert (fitted.fit.tuned, search.NO_MEMORY_TO_TUNE in notes) == (None, True)


def test_tuning_is_seeded_and_its_fast_path_matches_plain_transformers(small):
    encoder, texts = small.evaluator.readouts.encoder, [text for text, _ in ROWS[:6]]
    first, again, other = (tune(encoder, rows) for rows in (texts, texts, texts[1:]))
    assert first.digest == again.digest != other.digest
    [window] = encoder.windows("Where is my parcel?")
    # One tuned encoder has room, so the second evicts the first, which is then read again.
    prompts = [replace(window, tuned=tuned) for tuned in (first, other, None)]
    for prompt in prompts + prompts[:1]:
        plain = AutoModel.from_pretrained(small.basis.encoder)
        if prompt.tuned:
            plain.load_state_dict(safetensors.torch.load(prompt.tuned.read()), strict=False)
        expected = plain(torch.tensor([window.own]))[0][0].mean(0).detach()
        found = asyncio.run(encoder.engine.score([*prompts, prompt], ""))[-1].pooled[0]
        assert found == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_cancelled_tuning_takes_no_more_steps(small):
    encoder, steps = small.evaluator.readouts.encoder, []
    windows = encoder.windows_of_each([text for text, _ in ROWS])
    lesson = Lesson(windows, [w[0] for w in windows[:2]], np.eye(2)[np.arange(100) % 2])

    async def cancelled():
        task = asyncio.create_task(
            encoder.tuner.tune(lesson, lambda n: (steps.append(n), task.cancel()))
        )
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(cancelled())
    assert (len(steps), encoder.tuner.steps(lesson)) == (1, 32)


def test_damaged_tuned_weights_never_go_live_and_deleting_removes_them(small, tmp_path):
    store(tmp_path, leaning())
    registry = Registry(tmp_path, lambda _: None)
    store(tmp_path, leaning(tuned=tune(small.evaluator.readouts.encoder, ["a", "b"])))
    [file] = tmp_path.glob("encoder-*")
    file.write_bytes(file.read_bytes()[:1000])
    registry.refresh()
    assert registry.fits.named("team").version == 1
    with pytest.raises(SetupError, match="damaged"), Folder.editing(tmp_path) as folder:
        folder.use("team@2")
    with Folder.editing(tmp_path) as folder:
        folder.use("team@1")
        folder.delete("team@2")
    assert not file.exists()


@pytest.mark.parametrize("knows", [False, True])
def test_the_language_model_reads_every_row_only_if_it_can_win(
    small, monkeypatch, tokenizer, knows
):
    monkeypatch.setattr(search, "SAMPLE_ROWS", 30)
    monkeypatch.setattr(search, "FEWEST_ROWS_TO_TUNE", 1000)

    class Engine(ScriptedEngine):
        async def score(self, prompts, *_):
            self.prompts += prompts
            teams = [
                next(t for x, t in ROWS if x in tokenizer.decode(p.token_ids)) for p in prompts
            ]
            return [
                PromptResult(tuple(-1 - 5 * (knows and t != team) for t in TEAMS)) for team in teams
            ]

    served = altered(small, engine=(engine := Engine()))
    examples = [Example(n, "q", x, TEAM, TEAMS.index(team)) for n, (x, team) in enumerate(ROWS)]
    fitted, notes = fit(served, examples)
    assert (len(engine.prompts), fitted.fit.reads_language_model) == (100 if knows else 30, knows)
    assert (fitted.after.rows, any("read only 30 rows" in n for n in notes)) == (100, not knows)


def test_one_text_with_very_many_copies_is_not_the_whole_sample(small, monkeypatch):
    monkeypatch.setattr(search, "SAMPLE_ROWS", 20)
    monkeypatch.setattr(search, "FEWEST_ROWS_TO_TUNE", 30)
    monkeypatch.setattr(search, "ENOUGH_HELD_OUT_ROWS", 20)
    monkeypatch.setattr(encoder_tuning, "MOST_EPOCHS", 1)
    folds_of, lessons, lesson = search.folds_of, [], Observer.lesson
    monkeypatch.setattr(search, "folds_of", lambda rows: folds_of(rows)[::-1])  # The copies' first.
    monkeypatch.setattr(Observer, "lesson", lambda o, rows: lessons.append(rows) or lesson(o, rows))
    copies = [MARKED[0]._replace(state=f"Order {n} has been sent,") for n in range(30)]
    fitted, _ = fit(small, MARKED[:40] + copies)
    assert fitted.before.rows == 20
    assert len(lessons) >= 3  # Their fold holds out five texts, and each other nine.


def test_long_descriptions_do_not_swell_a_step(small, monkeypatch):
    encoder, tokens = small.evaluator.readouts.encoder, []
    monkeypatch.setattr(encoder_tuning, "BATCH_TOKENS", 100)
    monkeypatch.setattr(encoder_tuning, "MOST_EPOCHS", 1)
    run = encoder.tuner._run_pass
    monkeypatch.setattr(
        encoder.tuner,
        "_run_pass",
        lambda m, rows: tokens.append(sum(map(len, rows))) or run(m, rows),
    )
    options = [w[0] for w in encoder.windows_of_each([f"{n} word" * 10 for n in range(255)])]
    lesson = Lesson(encoder.windows_of_each(["a", "b"]), options, np.eye(255)[[7, 200]])
    asyncio.run(encoder.tuner.tune(lesson, lambda _: None))
    assert 50 < max(tokens) <= 106


def test_a_persons_label_wins_over_the_models(small):
    taught = [e._replace(taught=(0.9, 0.1), label=0) for e in MARKED[:30]]
    people = [e._replace(state=e.state.upper() + "!", label=1) for e in MARKED[:3]]
    fitter = Fitter(small.evaluator, small.basis, people + taught, Aim())
    assert [e.label for e in fitter.groups[0]] == [1] * 3 + [0] * 27
    [fitted] = asyncio.run(fitter.fit(no_progress))
    assert (fitted.fit.model_labelled, fitted.fit.reads_language_model) == (27, False)
