"""What a fit's figures and flags promise, on the real encoder."""

import asyncio
import csv
import json
import random

import pytest

from scorer_service.errors import SetupError
from scorer_service.fits.folder import Folder
from scorer_service.fits.lookup import Fits
from scorer_service.fits.near_copies import sketch_of
from scorer_service.judging.questions import JsonText, Kind, Request
from scorer_service.judging.state_text import key_order, with_keys_in
from scorer_service.quality.copies import find_copies
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import Fitter
from scorer_service.quality.progress import no_progress
from scorer_service.quality.thresholds import Aim
from tests.bodies import ROOT
from tests.fits.samples import store
from tests.quality.test_metrics import YES_NO, question
from tests.servers import ScriptedEngine, altered

with (ROOT / "examples/support/messages.csv").open() as file:
    ROWS = [(row["text"], row["team"]) for row in csv.DictReader(file)]
TEAMS = sorted({team for _, team in ROWS})
TEAM = question(Kind.CHOICE, *TEAMS)


@pytest.fixture(scope="module")
def served(blending):
    """The language model has no opinion, so the encoder decides."""
    return altered(blending, engine=ScriptedEngine(), readout="plain")


def fitter_of(served, asked, rows):
    examples = [Example(n, "q", text, asked, label) for n, (text, label) in enumerate(rows, 2)]
    return Fitter(served.evaluator, served.basis, examples, Aim())


def fitted_by(fitter):
    [fitted] = asyncio.run(fitter.fit(no_progress))
    return fitted


def as_json(**fields):
    return JsonText(json.dumps(fields, ensure_ascii=False))


@pytest.fixture(scope="module")
def ask(served, tmp_path_factory):
    """Asks a classifier that was fitted on JSON states and stored."""
    rows = [(as_json(text=text, channel="mail"), TEAMS.index(team)) for text, team in ROWS]
    del rows[-1]  # One more would be enough to try fine-tuning, which takes minutes.
    store(path := tmp_path_factory.mktemp("fits"), fitted_by(fitter_of(served, TEAM, rows)).fit)
    evaluator = altered(served, fits=Fits(Folder(path).live_fits())).evaluator

    def ask(state, temperature=1):
        plan = evaluator.plan(Request(state, ("q",), temperature))
        ask.seen = plan.questions[0].seen_in_fit
        return asyncio.run(evaluator.score(plan, ""))[0]

    return ask


def test_near_copies_with_shuffled_labels_stay_at_chance(served):
    rng = random.Random(0)
    labels = [(text, rng.randrange(2)) for text, _ in ROWS[:60]]
    forms = ("{}", "{}!!", "Hi, {}", "{} Ticket 4471")
    fitter = fitter_of(served, YES_NO, [(f.format(t), y) for t, y in labels for f in forms])
    after = fitted_by(fitter).after
    assert (after.rows <= 63, after.accuracy < 0.65, after.routing) == (True, True, None)


def test_lines_whose_labels_disagree_are_named(served):
    rows = [(text, 0) for text, _ in ROWS[:20]] + [(ROWS[0][0], 1), (ROWS[1][0] + "!!", 1)]
    notes = " ".join(fitter_of(served, YES_NO, rows).notes)
    assert "yes on line 2; no on line 22" in notes
    assert "yes on line 3; no on line 23" in notes


def test_texts_from_one_template_are_not_all_one_row():
    footer = " This message and its attachments are confidential, and meant for their addressee."
    assert len(find_copies([text + footer * 3 for text, _ in ROWS]).distinct) > 90
    assert len(find_copies([f"Is {n} prime?" for n in range(50)]).distinct) == 50
    assert len(find_copies([text for text, _ in ROWS]).distinct) == len(ROWS)


def test_a_common_template_hides_no_copies_among_the_other_rows():
    copied = [f"{text} #{n}" for text, _ in ROWS[:24] for n in range(3)]
    copies = find_copies([*copied, *(f"Is {n} prime?" for n in range(80))])
    assert len(copies.distinct) == 24 + 80
    assert copies.known.holds(sketch_of(ROWS[0][0]))
    assert not copies.known.holds(sketch_of("Is 97 prime?"))


def test_fit_says_when_the_rows_are_only_a_few_texts(served):
    rows = [(f"{text} #{n}", place % 2) for place, (text, _) in enumerate(ROWS) for n in range(6)]
    assert "a few texts" in " ".join(fitter_of(served, YES_NO, rows[:48]).notes)
    assert "a few texts" not in " ".join(fitter_of(served, YES_NO, rows[:72]).notes)


def test_a_near_copy_of_a_training_row_counts_as_seen(ask):
    ask(as_json(text=ROWS[0][0].upper() + "!!", channel="mail", id="a81f2"))
    assert ask.seen
    ask(as_json(text="You billed my card twice this month.", channel="mail"))
    assert not ask.seen


def test_the_order_of_keys_changes_no_answer(ask):
    text = "You billed my card twice this month."
    assert ask(as_json(channel="mail", text=text)) == ask(as_json(text=text, channel="mail"))


def test_keys_are_ordered_at_every_depth_and_rare_ones_are_not_stored():
    states = [as_json(z=[{"y": 1, "x": 2}], **{name: 0}) for name in ("ann", "bo", "cy")]
    assert key_order(states) == ("z", "y", "x")
    shown = with_keys_in(("z", "y", "x"), as_json(b=1, a=2, z=[{"x": 3, "y": 4}]))
    assert shown == '{"z": [{"y": 4, "x": 3}], "a": 2, "b": 1}'


def test_no_temperature_moves_a_flag(ask):
    texts = ["You billed my card twice.", "My order", "A problem with the app or my bill", "Help"]
    states = [as_json(text=text, channel="mail") for text in texts]
    flags = [[ask(state, t).needs_review for state in states] for t in (1, 0.1, 10)]
    assert (flags[1], flags[2], set(flags[0])) == (flags[0], flags[0], {True, False})


UNKNOWN_SCRIPTS = ["ขอใบเสร็จด้วยครับ", "Где мой заказ?", "我的包裹在哪里", "주문이 안 왔어요", "🎂🎂"]


def test_what_the_encoder_cannot_read_stops_a_fit_and_is_never_in_scope(served, ask):
    encoder = served.evaluator.readouts.encoder
    assert not any(encoder.can_read(as_json(message=text)) for text in UNKNOWN_SCRIPTS)
    assert all(map(encoder.can_read, ["Où est ma commande ?", "Größe 42 — 20 €", "Thanks 🎂"]))
    rows = [(f"{text} {n}", n % 2) for text in UNKNOWN_SCRIPTS for n in range(5)]
    with pytest.raises(SetupError, match=r"cannot read 25 of these 25.*SCORER_ENCODER=sentence"):
        fitter_of(served, YES_NO, rows)
    assert ask(as_json(text="ขอใบเสร็จด้วยครับ")).out_of_scope
