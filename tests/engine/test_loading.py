import pytest
import safetensors.torch
import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    Qwen2Config,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
)

from scorer_service.engine import checkpoint
from scorer_service.engine.contract import Prompt
from scorer_service.engine.device import choose_device, choose_dtype
from scorer_service.engine.head import VocabularyHead
from scorer_service.engine.local import choose_engine
from scorer_service.errors import SetupError
from tests.tiny_models import (
    CONFIGS,
    CPU,
    SHAPE,
    randomise,
    reference_runner,
    run_job,
    tiny_model,
    tree_runner,
)

PROMPT = Prompt((), tuple(range(3, 30)), ((1,), (2,)))


def expected_log_probs(model):
    logits = model(input_ids=torch.tensor([PROMPT.token_ids])).logits[0, -1]
    return pytest.approx(logits.log_softmax(-1)[1:3].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        CONFIGS["gemma2"](),
        Qwen2Config(**SHAPE, use_sliding_window=True, sliding_window=8, max_window_layers=1),
        LlamaConfig(**SHAPE, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
        LlamaConfig(**SHAPE, hidden_act="gelu"),
    ],
)
def test_auto_leaves_to_the_reference_what_the_tree_cannot_run(config, caplog):
    with caplog.at_level("INFO"):
        assert choose_engine("auto", config) == "reference"
    assert "reference engine" in caplog.text
    with pytest.raises(SetupError, match="cannot run"):
        choose_engine("tree", config)


def test_the_reference_keeps_a_logit_cap():
    model = tiny_model("gemma2")
    assert run_job(reference_runner(model), [PROMPT])[0].log_probs == expected_log_probs(model)


def test_the_head_separates_logits_that_bfloat16_would_tie():
    weight = torch.tensor([[20.0, 0.0], [20.0, 1.0]], dtype=torch.bfloat16)
    log_probs = VocabularyHead(weight).log_probs(
        torch.tensor([[1.0, 0.05]]), torch.tensor([0, 0]), torch.tensor([0, 1])
    )
    assert log_probs.exp().tolist() == pytest.approx([0.4875, 0.5125], abs=1e-4)


@pytest.mark.parametrize("layout", ["text-only", "with vision tower"])
@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_5_loads_from_both_layouts(tmp_path, layout, tied):
    text = CONFIGS["qwen3.5"]()
    text.tie_word_embeddings = tied
    if layout == "text-only":
        model = randomise(AutoModelForCausalLM.from_config(text))
    else:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
        model = randomise(Qwen3_5ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)

    assert choose_engine("auto", checkpoint.load_config(str(tmp_path))) == "tree"
    loaded = checkpoint.load_weights(str(tmp_path), torch.float32)
    assert not any("visual" in name for name, _ in loaded.named_parameters())
    assert run_job(tree_runner(loaded), [PROMPT])[0].log_probs == expected_log_probs(model)


def test_pickled_weights_are_refused(tmp_path):
    model = tiny_model("qwen3")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="safetensors"):
        checkpoint.load_weights(str(tmp_path), torch.float32)


def test_missing_weights_are_refused_not_made_up(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"model\.norm\.weight"):
        checkpoint.load_weights(str(tmp_path), torch.float32)


def test_code_beside_a_model_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(SetupError, match="custom code"):
        checkpoint.load_config(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("features", "dtype"),
    [({"avx512_f": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16)],
)
def test_bfloat16_only_where_the_cpu_has_it(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert choose_dtype("auto", CPU) == dtype


def test_a_missing_gpu_is_named():
    with pytest.raises(SetupError, match="cuda:99"):
        choose_device("cuda:99")


def test_a_quantised_checkpoint_with_a_vision_tower_is_refused(tmp_path):
    config = Qwen3_5Config(text_config=CONFIGS["qwen3.5"]())
    config.quantization_config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="quantised"):
        checkpoint.load_config(str(tmp_path))


def test_scales_are_never_ignored(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    weights["model.layers.0.mlp.up_proj.weight_scale"] = torch.tensor(0.5)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match="quantised"):
        checkpoint.load_weights(str(tmp_path), torch.float32)


def test_the_digest_follows_each_weight_the_config_and_the_precision_but_no_folder(tmp_path):
    def digest(folder, dtype=torch.float32):
        model.save_pretrained(tmp_path / folder)
        return checkpoint.full_digest(checkpoint.load_weights(str(tmp_path / folder), dtype))

    model = tiny_model("qwen3")
    digests = [digest("one"), digest("one", torch.bfloat16)]
    assert digest("copy") == digests[0]
    model.model.layers[1].mlp.up_proj.weight[0, 1] += 1e-3
    digests.append(digest("one"))
    model.config.rms_norm_eps *= 2
    assert len({*digests, digest("one")}) == 4
