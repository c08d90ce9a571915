import asyncio
import copy
import json
import re

import pytest
import torch
from huggingface_hub.errors import IncompleteSnapshotError
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load, save_file
from transformers import BertTokenizer, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from scorer_service.engine.contract import Prompt
from scorer_service.errors import SetupError
from scorer_service.models import checkpoint, loaded
from scorer_service.models import source as model_source
from scorer_service.models.adapter import WEIGHTS_FILE, merge_adapter
from scorer_service.models.source import CONTRACT_FILE, find_source
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.servers import MODEL
from tests.tiny_models import (
    randomise,
    reference_runner,
    run_job,
    tiny_config,
    tiny_model,
    tree_runner,
)

PROMPT = Prompt((), tuple(range(3, 30)), ((1,), (2,)))


def log_probs(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([PROMPT.token_ids])).logits[0, -1].log_softmax(-1)[1:3]


def save_adapter(model, folder, targets="all-linear", **options):
    """Save a LoRA that is not zero, and return what PEFT itself computes with it."""
    torch.manual_seed(0)
    before = log_probs(model)
    config = LoraConfig(
        r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False, **options
    )
    adapted = get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    assert (log_probs(adapted) - before).abs().max() > 0.005
    return pytest.approx(log_probs(adapted).tolist(), abs=1e-4)


def edit_tensors(folder, edit):
    save_file(edit(load((folder / WEIGHTS_FILE).read_bytes())), folder / WEIGHTS_FILE)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


@pytest.mark.parametrize("engine", ["tree", "reference"])
def test_a_real_adapter_on_both_engines(tmp_path, model, engine):
    stock = checkpoint.load_weights(MODEL, torch.float32)
    expected = save_adapter(stock, tmp_path / "tuned", ["q_proj", "down_proj"])
    settings = Settings(
        adapter=str(tmp_path / "tuned"), engine=engine, device="cpu", dtype="float32"
    )
    served = load_model(settings)

    async def score():
        async with served.running():
            return await served.evaluator.engine.score([PROMPT], "")

    assert asyncio.run(score())[0].log_probs == expected
    assert served.id == "tuned"
    assert model.basis.mismatch(served.basis) == "no adapter"


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("runner", [tree_runner, reference_runner])
@pytest.mark.parametrize(
    ("family", "targets", "prefix"),
    [
        ("qwen3.5", "all-linear", "model.layers"),
        ("qwen3.5", "all-linear", "model.language_model.layers"),
        ("llama", ["lm_head", "v_proj"], "model.layers"),
    ],
)
def test_each_naming_and_a_tied_head(tmp_path, runner, family, targets, prefix):
    expected = save_adapter(tiny_model(family), tmp_path, targets)
    edit_tensors(tmp_path, renamed("model.layers", prefix))
    merged = merge_adapter(tiny_model(family), tmp_path)
    assert run_job(runner(merged), [PROMPT])[0].log_probs == expected


@pytest.mark.parametrize("spelled", [str, re.escape])
def test_an_adapter_trained_with_the_vision_tower_keeps_its_alpha_pattern(tmp_path, spelled):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = Qwen3_5Config(text_config=tiny_config("qwen3.5"), vision_config=vision)
    whole = randomise(Qwen3_5ForConditionalGeneration(config))
    whole.save_pretrained(tmp_path / "base")
    stronger = {spelled("model.language_model.layers.2.mlp.down_proj"): 16}
    expected = save_adapter(whole, tmp_path, alpha_pattern=stronger)
    merged = merge_adapter(checkpoint.load_weights(str(tmp_path / "base"), torch.float32), tmp_path)
    assert run_job(tree_runner(merged), [PROMPT])[0].log_probs == expected


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (renamed("layers.2", "layers.7"), "layers.7.* matches no module"),
        (lambda tensors: tensors | {"extra.weight": torch.ones(1)}, "extra.weight matches no"),
        (lambda tensors: dict(sorted(tensors.items())[1:]), "lacks the tensor"),
        (lambda tensors: {name: torch.ones(2, 2) for name in tensors}, "does not fit"),
    ],
)
def test_an_adapter_is_used_whole_or_refused(tmp_path, edit, words):
    save_adapter(tiny_model("llama"), tmp_path)
    edit_tensors(tmp_path, edit)
    with pytest.raises(SetupError, match=words):
        merge_adapter(tiny_model("llama"), tmp_path)


TEXT = torch.tensor([[*range(3, 30), 61]])
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def trained(folder, family, vocabulary=None, embeddings=False, **options):
    """Saves an adapter whose every tensor has moved, and returns the model that holds it."""
    model = tiny_model(family)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ["v_proj"]} | options)
    adapted = get_peft_model(model, config).eval()
    for weight in adapted.parameters():
        weight.data += torch.randn_like(weight) * 0.1 * weight.requires_grad
    adapted.save_pretrained(folder, save_embedding_layers=embeddings)
    (folder / "tokenizer.json").write_text("{}")
    return adapted.requires_grad_(False)


def assert_same_answers(found, expected, text=TEXT):
    answers = (model(input_ids=text).logits.log_softmax(-1) for model in (found, expected))
    torch.testing.assert_close(*answers, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["lm_head"], "trainable_token_indices": [5, 40]}),
        ("llama", {"target_modules": ["lm_head"], "init_lora_weights": "pissa"}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"init_lora_weights": "olora", "use_rslora": True}),
        ("llama", {"modules_to_save": ["embed_tokens"], "use_dora": True}),
        ("llama-biased", {"bias": "all", "lora_bias": True}),
        ("qwen3-moe", {"target_parameters": EXPERTS}),
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("gpt-oss", {"target_parameters": EXPERTS}),
    ],
)
def test_the_merged_model_gives_pefts_answers(tmp_path, family, options):
    in_training = trained(tmp_path, family, **options)
    merged = merge_adapter(tiny_model(family), tmp_path)
    assert_same_answers(merged, in_training)
    assert_same_answers(merged, PeftModel.from_pretrained(tiny_model(family), tmp_path))
    expected = pytest.approx(log_probs(in_training).tolist(), abs=1e-4)
    assert run_job(tree_runner(merged), [PROMPT])[0].log_probs == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"embeddings": True}),
        ("llama", {"embeddings": True, "trainable_token_indices": [64, 65]}),
        ("llama", {"trainable_token_indices": [64, 65]}),
        ("qwen3", {"embeddings": True, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_added_tokens_get_their_rows(tmp_path, family, options):
    in_training = trained(tmp_path, family, 66, **options)
    merged = merge_adapter(tiny_model(family), tmp_path)
    assert_same_answers(merged, in_training, torch.tensor([[3, 64, 9, 65, 7]]))
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == (family == "llama")
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match="adds tokens; save its tokenizer"):
        merge_adapter(tiny_model(family), tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_for_each_expert_as_transformers_4_saved_it(tmp_path):
    LoraConfig(r=2, lora_alpha=4, target_modules=["down_proj"]).save_pretrained(tmp_path)
    expected, tensors = tiny_model("qwen3-moe"), {}
    for number, layer in enumerate(expected.model.layers):
        for expert, weight in enumerate(layer.mlp.experts.down_proj):
            a, b = torch.randn(2, 16) * 0.2, torch.randn(32, 2) * 0.2
            weight += 2 * b @ a
            name = f"base_model.model.model.layers.{number}.mlp.experts.{expert}.down_proj"
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    save_file(tensors, tmp_path / WEIGHTS_FILE)
    assert_same_answers(merge_adapter(tiny_model("qwen3-moe"), tmp_path), expected)


def test_an_adapters_tokenizer_is_used_only_if_it_adds_tokens(tmp_path):
    own = BertTokenizer(chat_template="the base's")
    own.save_pretrained(tmp_path / "base")
    source = model_source.ModelSource(str(tmp_path / "base"), "tuned", adapter=tmp_path)
    own.chat_template = "its own"
    own.save_pretrained(tmp_path)
    assert loaded.tokenizer_of(source, Settings()).chat_template == "the base's"
    own.add_tokens(["<sku>"])
    own.save_pretrained(tmp_path)
    used = loaded.tokenizer_of(source, Settings())
    assert (used.tokenize("<sku>"), used.chat_template) == (["<sku>"], "its own")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2 had changed"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga had changed"),
        ({"layer_replication": [(0, 2), (1, 3)]}, "v_proj would not compute what it does in PEFT"),
        ({"alora_invocation_tokens": [20], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ({"vocabulary": 66, "modules_to_save": ["lm_head"]}, "lacks their rows of model.embed"),
    ],
)
def test_what_cannot_give_pefts_answers_is_refused_with_the_cause(tmp_path, options, words):
    trained(tmp_path, "llama-biased", **options)
    with pytest.raises(SetupError, match=words):
        merge_adapter(tiny_model("llama-biased"), tmp_path)


def source_for(tmp_path, files, **settings):
    for name, content in (
        {"lora/adapter_config.json": {"base_model_name_or_path": "org/base"}} | files
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    return find_source(Settings(**settings), "org/default")


@pytest.mark.parametrize(
    ("files", "settings", "words"),
    [
        ({}, {"adapter": "lora", "model": "other/base"}, "trained on org/base"),
        (
            {f"base/{CONTRACT_FILE}": {"base_checkpoint": "org/base"}},
            {"adapter": "lora", "model": "base"},
            "merged weights",
        ),
        (
            {f"lora/{CONTRACT_FILE}": {"revision": "a"}},
            {"adapter": "lora", "revision": "b"},
            "REVISION",
        ),
        ({}, {"model": "lora"}, "holds an adapter"),
        ({"lora/necro_adapter.json": {}}, {"adapter": "lora"}, "Necro's prompt"),
        ({"base/necro_model.json": {}}, {"model": "base"}, "Necro's prompt"),
        ({f"lora/{CONTRACT_FILE}": {"prompt_format": 2}}, {"adapter": "lora"}, "prompt format 2"),
        ({f"lora/{CONTRACT_FILE}": {"modelid": "x"}}, {"adapter": "lora"}, "modelid"),
    ],
)
def test_refusals_give_the_reason(tmp_path, monkeypatch, files, settings, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=words):
        source_for(tmp_path, files, **settings)


def test_the_contract_of_a_model_on_the_hub_counts_too(tmp_path, monkeypatch):
    (tmp_path / "necro_model.json").write_text("{}")
    monkeypatch.setattr(model_source, "snapshot_download", lambda *_, **__: tmp_path)
    with pytest.raises(SetupError, match="Necro's prompt"):
        find_source(Settings(model="org/merged"), "")


def test_a_contract_names_the_model_its_base_and_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contract = {"model_id": "router-2", "base_checkpoint": "org/big", "revision": "abc"}
    files = {f"lora/{CONTRACT_FILE}": contract, f"merged/{CONTRACT_FILE}": contract}
    source = source_for(tmp_path, files, adapter="lora")
    assert (source.model_id, source.checkpoint, source.revision) == ("router-2", "org/big", "abc")
    assert source_for(tmp_path, files, model="merged").model_id == "router-2"


def test_the_fingerprint_follows_the_weights_not_their_precision():
    model = tiny_model("llama")
    before = checkpoint.fingerprint(model)
    assert checkpoint.fingerprint(model.bfloat16()) == before
    model.model.layers[1].mlp.up_proj.weight.mul_(1.1)
    assert checkpoint.fingerprint(model) != before


def test_a_contract_overrides_necros_record(tmp_path):
    record = {"checkpoint": "some/base", "model_id": "n", "recommended_temperatures": {"noul": 2}}
    (tmp_path / "necro_adapter.json").write_text(json.dumps(record))
    (tmp_path / "adapter_config.json").write_text("{}")
    (copy := tmp_path / "copy").mkdir()
    (tmp_path / "scorer_contract.json").write_text(json.dumps({"base_checkpoint": str(copy)}))
    settings = Settings(adapter=str(tmp_path), model=str(copy), prompt=tmp_path / "p.json")
    found = model_source.find_source(settings, "")
    assert (found.model_id, found.temperatures) == ("n", {"noul": 2})


def test_an_incomplete_cache_never_hides_a_prompt_file(tmp_path, monkeypatch):
    def download(*_, allow_patterns, **__):
        if list(filter_repo_objects([missing], allow_patterns=allow_patterns)):
            raise IncompleteSnapshotError(missing, str(tmp_path))
        return tmp_path

    monkeypatch.setattr(model_source, "snapshot_download", download)
    missing = "special_tokens_map.json"
    assert model_source.find_source(Settings(), "some/model").folders == (tmp_path,)
    missing = "decision_config.json"
    with pytest.raises(SetupError, match="cannot tell which prompt"):
        model_source.find_source(Settings(), "some/model")
