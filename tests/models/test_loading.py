import asyncio
import copy

import pytest
import safetensors.torch
import torch
from transformers import (
    AutoModelForCausalLM,
    Mistral3Config,
    Mistral3ForConditionalGeneration,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
)

from scorer_service.engine.contract import Prompt
from scorer_service.engine.hooks.dense import GatedMlp
from scorer_service.engine.outputs import OutputLayer
from scorer_service.errors import SetupError
from scorer_service.models import checkpoint
from scorer_service.models.engines import start_engine
from scorer_service.models.hardware import choose_dtype
from scorer_service.models.speed_up import speed_up
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.servers import MODEL
from tests.tiny_models import (
    CPU,
    randomise,
    reference_runner,
    run_job,
    save_with_tokenizer,
    tiny_config,
    tiny_model,
    tree_runner,
)

PROMPT = Prompt((), tuple(range(3, 30)), ((1,), (2,)))


def expected_log_probs(model):
    logits = model(input_ids=torch.tensor([PROMPT.token_ids])).logits[0, -1]
    return pytest.approx(logits.log_softmax(-1)[1:3].tolist(), abs=1e-4)


def test_the_reference_keeps_a_logit_cap():
    model = tiny_model("gemma2")
    assert run_job(reference_runner(model), [PROMPT])[0].log_probs == expected_log_probs(model)


def test_the_output_layer_separates_logits_that_bfloat16_would_tie():
    layer = torch.nn.Linear(2, 2, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight[:] = torch.tensor([[20.0, 0.0], [20.0, 1.0]])
    log_probs = OutputLayer(layer)(torch.tensor([[1.0, 0.05]]))[0].log_softmax(0)
    assert log_probs.exp().tolist() == pytest.approx([0.4875, 0.5125], abs=1e-4)


@pytest.mark.parametrize("layout", ["text-only", "with vision tower"])
@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_5_loads_from_both_layouts(tmp_path, layout, tied):
    text = tiny_config("qwen3.5")
    text.tie_word_embeddings = tied
    if layout == "text-only":
        model = randomise(AutoModelForCausalLM.from_config(text))
    else:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
        model = randomise(Qwen3_5ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)

    loaded = checkpoint.load_weights(str(tmp_path), torch.float32)
    assert not any("visual" in name for name, _ in loaded.named_parameters())
    assert run_job(tree_runner(loaded), [PROMPT])[0].log_probs == expected_log_probs(model)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3"])
def test_16_bit_files_in_fp32_give_what_a_plain_load_gives(tmp_path, family):
    tiny_model(family).bfloat16().save_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype="float32", attn_implementation="eager"
    )
    engine, name = start_engine(
        "auto", lambda: checkpoint.load_weights(str(tmp_path), None), torch.float32
    )
    [result] = asyncio.run(engine.score([PROMPT], ""))
    assert (name, result.log_probs) == ("tree", expected_log_probs(plain))


def test_a_model_with_no_class_for_text_alone_loads_whole(tmp_path):
    vision = {"model_type": "pixtral", "hidden_size": 16, "num_hidden_layers": 1}
    config = Mistral3Config(text_config=tiny_config("mistral"), vision_config=vision)
    model = randomise(Mistral3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    assert checkpoint.count_parameters(config) == model.num_parameters()
    loaded = checkpoint.load_weights(str(tmp_path), torch.float32)
    assert run_job(tree_runner(loaded), [PROMPT])[0].log_probs == expected_log_probs(model)


def test_an_mlp_that_clamps_large_values_is_left_as_it_is():
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda _, __, x: x.clamp(max=20))
    speed_up(model)
    assert [layer.mlp is mlp or type(layer.mlp) for layer in model.model.layers] == [
        True,
        GatedMlp,
        GatedMlp,
    ]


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


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("awq", "pip install"),
        ("compressed-tensors", "compressed.tensors"),
        ("home-made", "home-made"),
    ],
)
def test_a_quantised_checkpoint_is_refused_with_what_it_needs(tmp_path, method, words):
    config = Qwen3_5Config(text_config=tiny_config("qwen3.5"))
    config.quantization_config = {"quant_method": method}
    config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=f"is quantised.*{words}"):
        checkpoint.check_quantisation("it", checkpoint.load_config(str(tmp_path)))


def test_fp8_weights_load_with_their_scales(tmp_path):
    model = tiny_model("qwen3")
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.config.save_pretrained(tmp_path)
    weights = dict(model.state_dict())
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weights[name] = (weight * 8).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 1 / 8)
            weight.copy_(weights[name].float() / 8)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert checkpoint.check_quantisation("it", checkpoint.load_config(str(tmp_path)))
    loaded = checkpoint.load_weights(str(tmp_path), torch.float32)
    assert run_job(tree_runner(loaded), [PROMPT])[0].log_probs == expected_log_probs(model)


def test_a_template_can_be_supplied_to_a_model_that_ships_none(tmp_path, tokenizer):
    bare = copy.deepcopy(tokenizer)
    bare.chat_template = None
    save_with_tokenizer(tmp_path, bare)
    with pytest.raises(SetupError, match="SCORER_CHAT_TEMPLATE"):
        load_model(Settings(model=str(tmp_path)))
    (template := tmp_path / "mine.txt").write_text("Hark!" + tokenizer.chat_template, "utf-8-sig")
    served = load_model(Settings(model=str(tmp_path), chat_template=template, encoder="none"))
    assert tokenizer.decode(served.evaluator.readouts.own.opening).startswith("Hark!")


def test_a_pinned_revision_is_the_one_that_is_asked_for():
    with pytest.raises(SetupError, match="could not load"):
        load_model(Settings(model=MODEL, revision="0" * 40))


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
