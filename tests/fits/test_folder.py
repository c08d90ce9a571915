"""Storing fits, and following their folder."""

import dataclasses
import gc
import hashlib
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Figures, Scope
from scorer_service.fits.folder import Folder
from scorer_service.fits.lookup import Fits
from scorer_service.fits.registry import Registry
from tests.bodies import rpc, rpc_choice
from tests.fits.samples import BASIS, for_type, leaning, store
from tests.processes import invoke
from tests.servers import altered, running


def registry(path, basis=BASIS):
    return Registry(path, lambda fit: fit.basis.mismatch(basis))


def test_a_version_comes_back_whole_and_never_changes(tmp_path):
    figures, scope = Figures(50, 0.9, 0.3, 0.04, 0.9, 0.5), Scope(np.eye(3, dtype=np.float32), 0.4)
    first = leaning(figures=figures, scope=scope, row_hashes=frozenset({"hash"}))
    store(tmp_path, first, for_type())
    before = {path: path.read_bytes() for path in tmp_path.glob("*-*")}
    assert str(store(tmp_path, leaning(3))[0]) == "team@2"

    fits = registry(tmp_path).fits
    old = fits.named("team@1")
    assert (old.digest, old.figures, old.row_hashes) == (first.digest, figures, {"hash"})
    assert (fits.named("team").version, fits.by_kind["choice"].correction.temperature) == (2, 3)
    assert before == {path: path.read_bytes() for path in before}


def test_a_failed_write_leaves_the_old_fits(tmp_path, monkeypatch):
    store(tmp_path, leaning())
    write = Path.write_bytes
    monkeypatch.setattr(
        Path, "write_bytes", lambda p, b: 1 / 0 if "fits.json" in p.name else write(p, b)
    )
    with pytest.raises(ZeroDivisionError):
        store(tmp_path, leaning(3))
    assert list(registry(tmp_path).fits.versions) == ["team@1"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weights": "retrained"}, "other weights"),
        ({"weights": None, "model": "remote"}, "other weights"),
        ({"adapter": "lora"}, "another adapter"),
        ({"chat_template": "edited"}, "another chat template"),
        ({"prompt_format": 2}, "prompt format 2"),
        ({"encoder": "org/small", "encoder_digest": "1"}, "SCORER_ENCODER=org/small"),
    ],
)
def test_an_unsuitable_version_stops_a_start_but_not_a_server(tmp_path, caplog, change, words):
    store(tmp_path, leaning())
    following = registry(tmp_path)
    store(tmp_path, leaning(basis=dataclasses.replace(BASIS, **change)), leaning(name="other"))
    for _ in range(2):
        following.refresh()
    assert sorted(map(str, following.fits)) == ["other@1", "team@1"]
    assert caplog.text.count(words) == 1
    with pytest.raises(SetupError, match=words):
        registry(tmp_path)


@pytest.mark.parametrize("pattern", ["fits.json", "version-*", "tensors-*"])
def test_a_half_written_version_is_served_once_it_is_whole(tmp_path, caplog, pattern):
    store(tmp_path, leaning())
    following, old = registry(tmp_path), set(tmp_path.glob("*-*"))
    store(tmp_path, leaning(3))
    [path] = set(tmp_path.glob(pattern)) - old
    whole = path.read_bytes()
    path.write_bytes(whole[:40])
    following.refresh()
    assert (following.fits.named("team").version, "could not read" in caplog.text) == (1, True)
    path.write_bytes(whole)
    following.refresh()
    assert following.fits.named("team").version == 2


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "fits.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(SetupError, match="format 4"):
        Folder(tmp_path)


def test_the_commands_list_versions_and_roll_back(tmp_path):
    store(tmp_path, leaning(name="a@b/c"), leaning(3, name="a@b/c"))
    assert invoke(tmp_path, "fits", "use", "a@b/c@1", fits=tmp_path).exit_code == 0
    for wrong in ("a@b/c", "a@b/c@3", "a@b/c@0", "other@1"):
        assert "there is no" in invoke(tmp_path, "fits", "use", wrong, fits=tmp_path).stderr
    listed = json.loads(invoke(tmp_path, "fits", "list", "--json", fits=tmp_path).stdout)
    assert [(entry["version"], entry["live"]) for entry in listed] == [(1, True), (2, False)]
    (tmp_path / Folder(tmp_path).classifiers["a@b/c"].versions[0]).unlink()
    shown = invoke(tmp_path, "fits", "list", fits=tmp_path)
    assert ("a@b/c@2" in shown.stdout, "version 1 is left out" in shown.stderr) == (True, True)


def listed(path):
    entries = json.loads(invoke(path, "fits", "list", "--json", fits=path).stdout)
    return {f"{entry['name']}@{entry['version']}": entry["live"] for entry in entries}


def test_deleted_numbers_never_shift_or_return(tmp_path):
    def delete(what):
        return invoke(tmp_path, "fits", "delete", what, fits=tmp_path).output

    store(tmp_path, leaning(1), leaning(2), leaning(3), leaning(2, name="other"), for_type())
    (tmp_path / "version-notes.txt").write_text("mine")
    assert "is live" in delete("team@3")
    assert "is deleted" in delete("team@2")
    assert all("there is no" in delete(gone) for gone in ("team@2", "team@4", "teem"))
    assert listed(tmp_path) == {"other@1": True, "team@1": False, "team@3": True}
    assert "is deleted" in delete("team")
    assert "is deleted" in delete("choice")
    # The tensors that other@1 shares with team@2 stay.
    assert [str(fit) for fit in registry(tmp_path).fits] == ["other@1"]
    assert len(list(tmp_path.glob("*-*"))) == 3
    assert str(store(tmp_path, leaning())[0]) == "team@4"
    assert registry(tmp_path).fits.matching(leaning().question).name == "other"  # Now the oldest.


def test_a_server_drops_and_frees_what_is_deleted(tmp_path):
    store(tmp_path, leaning(), leaning(3))
    following = registry(tmp_path)
    served = [weakref.ref(following.fits.named(name)) for name in ("team@1", "team@2")]
    store(tmp_path, leaning(basis=dataclasses.replace(BASIS, weights="other")))
    following.refresh()
    assert following.fits.named("team").version == 2
    with Folder.editing(tmp_path) as folder:
        folder.delete("team@1")
        folder.delete("team@2")
    following.refresh()
    gc.collect()
    assert (following.fits.versions, [fit() for fit in served]) == ({}, [None, None])


def test_a_classifier_may_have_no_live_version(tmp_path):
    store(tmp_path, leaning(), live=False)
    fits = registry(tmp_path).fits
    assert (fits.named("team"), fits.matching(leaning().question)) == (None, None)
    assert (fits.named("team@1").version, listed(tmp_path)) == (1, {"team@1": False})


def test_format_2_opens_and_a_name_in_it_takes_over_no_version(tmp_path):
    names = "team", "team@1", "team@2", "price@2024"
    fits = store(tmp_path, *(leaning(odds, name) for odds, name in enumerate(names, 1)))
    index = json.loads((tmp_path / "fits.json").read_text())
    assert list(index["classifiers"]) == list(names)
    (tmp_path / "fits.json").write_text(json.dumps(index | {"format_version": 2}))
    served = registry(tmp_path).fits
    asked = "team@1", "team_1", "team_2", "price@2024"
    assert [served.named(name).digest for name in asked] == [fit.digest for fit in fits]
    assert served.named("team@2") is None


def test_the_list_has_a_threshold_for_each_side(tmp_path):
    store(tmp_path, leaning(figures=Figures(50, 0.9, 0.3, 0.04, 0.9, None, (0.25, None))))
    assert "yes 0.250, no -" in invoke(tmp_path, "fits", "list", fits=tmp_path).stdout


def test_format_1_opens_as_version_1_with_its_prompt_and_answers(
    tmp_path, model, scripted, tokenizer
):
    names, instructions = ["5 days", "10 days", "2 days"], "When?\nOptions: see below"
    tensors = safetensors.numpy.save({"0.bias": np.log([5.0, 10.0, 2.0])})
    file = f"tensors-{hashlib.sha256(tensors).hexdigest()[:16]}.safetensors"
    options = [{"name": name, "description": ""} for name in names]
    entries = [
        {"name": "q", "kind": "choice", "method": method, "temperature": 1.0, "row_hashes": []}
        | {"question": {"kind": "choice", "instructions": asked, "options": options}}
        for asked, method in ((instructions, "temperature_and_bias"), ("Why?", "temperature"))
    ]
    basis = {"model": "model", "weights": "weights", "adapter": None, "chat_template": "template"}
    basis |= {"prompt_format": 1, "readout": "balanced"}
    index = {"format_version": 1, "basis": basis, "tensors": file, "fits": entries}
    (tmp_path / file).write_bytes(tensors)
    (tmp_path / "fits.json").write_text(json.dumps(index))

    for _ in ("as released", "after another fit was added"):
        fits = Fits(Folder(tmp_path).live_fits())
        assert list(fits.versions)[:2] == ["q@1", "q-2@1"]
        with running(altered(model, engine=scripted.engine, fits=fits, readout="auto")) as service:
            question = rpc_choice(*names) | {"instructions": {"text": instructions}}
            [answer] = service.evaluate(rpc(question)).answers
        probabilities = [option.probability for option in answer.choice.probabilities]
        assert probabilities == pytest.approx([5 / 17, 10 / 17, 2 / 17])
        shown = tokenizer.decode(scripted.engine.prompts[-2].own)
        assert f"{instructions}\nOptions:\nA. 10 days\nB. 2 days\nC. 5 days\n" in shown
        store(tmp_path, leaning())
