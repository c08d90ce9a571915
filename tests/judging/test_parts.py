import json
import tracemalloc
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorer_service.judging.answers import Answer, Span
from scorer_service.judging.combining import Combination
from scorer_service.judging.parts import PartSize, parts_of
from scorer_service.judging.questions import JsonText, Kind

SIZE = PartSize(len, 40, 40)


def cut(value, size=SIZE):
    if isinstance(value, str):
        return list(parts_of(value, size))
    parts = parts_of(JsonText(json.dumps(value, ensure_ascii=False)), size)
    return [(json.loads(state), span) for state, span in parts]


@settings(max_examples=200)
@given(st.text("ab .\n。猫🎂", max_size=300), st.integers(8, 60))
def test_no_character_is_dropped_and_each_span_is_its_part(text, length):
    parts = cut(text, PartSize(len, length, length))
    assert all(text[start:stop] == part for part, (start, stop, _) in parts)
    covered = {at for _, span in parts for at in range(*span[:2])}
    assert covered >= {at for at, char in enumerate(text) if not char.isspace()}
    assert max(len(part) for part, _ in parts) <= 2 * length


def test_text_is_cut_at_sentences_and_neighbours_meet_in_a_part():
    found = [part for part, _ in cut("It rained all day. We stayed in. Tea was cold. Nobody came.")]
    assert found == [
        "It rained all day. We stayed in.",
        "We stayed in. Tea was cold. Nobody came.",
    ]


def test_a_line_that_fits_is_never_cut():
    lines = ["Hello. Hi. How are you?", "Win cash. Call now. Hurry.", "Fine. See you. Bye now."]
    assert [part for part, _ in cut("\n".join(lines))] == lines


def test_a_list_is_cut_between_items_and_a_long_item_inside():
    long = {"by": "bo", "text": "One two three four. Five six seven eight. Nine ten eleven twelve."}
    parts = cut(["hi", "hello", long, "bye"])
    assert (parts[0], parts[-1]) == ((["hi", "hello"], Span(0, 2)), (["bye"], Span(3, 4)))
    assert {span for _, span in parts[1:-1]} == {Span(2, 3)}
    assert " ".join(item["text"] for [item], _ in parts[1:-1]) == long["text"]
    assert all(item["by"] == "bo" for [item], _ in parts[1:-1])


def test_an_objects_short_fields_go_with_every_part_of_each_long_one():
    body, notes = "A sentence that is long. " * 5, "Another long sentence. " * 5
    state = {"title": "Hi", "post": {"body": body}, "notes": notes, "n": 1}
    parts = cut(state)
    assert all((part["title"], part["n"]) == ("Hi", 1) for part, _ in parts)
    assert {span.field for _, span in parts} == {"post.body", "notes"}
    for part, (start, stop, field) in parts:
        shown = part["notes"] if field == "notes" else part["post"]["body"]
        assert shown == (notes if field == "notes" else body)[start:stop]


def test_an_object_of_many_small_fields_is_not_repeated_in_each_part():
    parts = cut(state := {f"k{n}": "word" for n in range(2000)})
    assert {key for part, _ in parts for key in part} == set(state)
    assert sum(len(part) for part, _ in parts) < 2.1 * len(state)


@pytest.mark.parametrize("unit", ["word ", "猫", "Yes. ", " "])
def test_cutting_takes_no_more_memory_for_more_text(unit):
    text = "a" + unit * (100_000 // len(unit)) + "z"
    tracemalloc.start()
    longest = max(len(part) for part, _ in parts_of(text, PartSize(len, 400, 400)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (longest <= 520, peak < 250_000) == (True, True)


@pytest.mark.parametrize("unit", ["ที่นี่มีน้ำ", "e\u0301\u0323x", "👩🏽\u200d🚀"])
def test_marks_and_joined_emoji_stay_whole(unit):
    for part, _ in cut(unit * 50, PartSize(len, 17, 17)):
        assert unicodedata.category(part[0])[0] != "M"
        assert (part[0] in "\u200dำ🏽🚀", part[-1] == "\u200d") == (False, False)


def test_blank_stretches_are_no_parts():
    assert cut(" \n" * 5000) == [("", Span(0, 0))]
    assert cut(" " * 5000 + "Hi" + " " * 5000) == [("Hi", Span(5000, 5002))]


@pytest.mark.parametrize("empty", ["", [], {}, None])
def test_an_empty_value_under_a_long_key_is_kept(empty):
    assert [part for part, _ in cut({"k" * 50: empty})] == [{"k" * 50: empty}]


def test_a_huge_key_and_a_huge_number_are_read_once():
    key = "A key. " * 500 + "Zebra."
    parts = cut({key: ["A value."] * 500, "n": int("7" * 500)})
    shown = [json.dumps(part) for part, _ in parts]
    assert (max(map(len, shown)) < 150, sum("Zebra" in text for text in shown)) == (True, 1)
    assert {span.field for _, span in parts} == {key, "n"}


def test_short_fields_have_one_allowance_at_all_depths():
    state = "Words. " * 100
    for _ in range(10):
        state = {"n": "A short note, of some length.", "i": state}
    shown = [json.dumps(part) for part, _ in cut(state)]
    counts = [(text.count("note"), text.count("Words")) for text in shown if "Words" in text]
    assert set(counts[:-1]) == {(2, 3)}


def test_little_is_counted_before_the_first_part_of_a_large_object():
    counted, size = [], PartSize(lambda text: counted.append(text) or len(text), 40, 40)
    next(parts_of(JsonText(json.dumps(dict.fromkeys(range(5000), 1))), size))
    assert len(counted) < 10


def test_words_that_a_tokenizer_does_not_know_still_fill_a_part():
    parts = cut(("ก" * 500 + " ") * 50, PartSize(lambda _: 1, 40, 40))
    assert max(len(part) for part, _ in parts) == 500


def combined(kind, *parts):
    found = Combination(kind, fitted=True)
    for at, probabilities in enumerate(parts):
        found.add(Answer(probabilities, 1, span=Span(at, at + 1)))
    return found


def test_many_parts_need_a_clearer_yes():
    def among_harmless(yes, count):
        return combined(Kind.YES_NO, *[(0.01, 0.99)] * (count - 1), (yes, 1 - yes))

    assert among_harmless(0.9, 8).result().probabilities[0] == pytest.approx(0.680, abs=1e-3)
    faint, clear = among_harmless(0.85, 125), among_harmless(0.99, 125)
    assert (faint.result().best, faint.overrules_a_yes, faint.result().span[0]) == (1, True, 124)
    assert (clear.result().best, clear.overrules_a_yes) == (0, False)


def test_a_text_that_is_a_faint_yes_throughout_stays_one():
    found = combined(Kind.YES_NO, *[(0.7, 0.3)] * 100).result()
    assert found.probabilities == pytest.approx((0.7, 0.3))


def test_unsure_parts_do_not_outvote_a_sure_one_on_a_choice_and_a_scale_is_their_mean():
    parts = [(0.4, 0.3, 0.3)] * 10 + [(0.0, 0.0, 1.0)]
    choice, scale = (combined(kind, *parts).result() for kind in (Kind.CHOICE, Kind.SCORE))
    assert (choice.best, choice.span) == (2, Span(10, 11))
    assert scale.probabilities == pytest.approx((4 / 11, 3 / 11, 4 / 11))
