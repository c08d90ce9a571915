"""Small random models of each family, with every weight away from its neutral value."""

import asyncio
import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.job import Job
from scorer_service.engine.reference import ReferenceRunner
from scorer_service.engine.scheduler import Scheduler, run_alone
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.models.speed_up import speed_up

CPU = torch.device("cpu")
VOCABULARY = 64
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
HYBRID = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 8192,
}
WINDOWED = {"head_dim": 8, "sliding_window": 6, "layer_types": [SLIDING, FULL, SLIDING]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {  # A model type, and its settings beyond SHAPE.
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 8}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"layer_types": [LINEAR, LINEAR, FULL]}),
    "qwen3.5-recurrent-last": ("qwen3_5_text", HYBRID | {"layer_types": [LINEAR, FULL, LINEAR]}),
    "gemma2": (
        "gemma2",
        WINDOWED
        | {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 1.0}
        | {"query_pre_attn_scalar": 2, "attn_implementation": "eager"},  # SDPA drops the cap.
    ),
    "gemma3": ("gemma3_text", WINDOWED),
    "gemma4": (
        "gemma4_text",
        WINDOWED
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 8}
        | {"vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 3.0},
    ),
    "granite": (
        "granite",
        {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    ),
    "granite-hybrid": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention", "mamba"], "shared_intermediate_size": 48}
        | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "num_local_experts": 0},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"sliding_window": 11}),
    "phimoe": ("phimoe", EXPERTS | {"sliding_window": 7}),
    "gpt-oss": ("gpt_oss", WINDOWED | EXPERTS),
    "lfm2": ("lfm2", {"layer_types": ["conv", FULL, "conv"], "block_multiple_of": 8}),
}


def tiny_config(family):
    model_type, settings = FAMILIES.get(family, (family, {}))
    return AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | settings))


def randomise(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
            weight.data = torch.linspace(-6, 1, len(weight))
        else:
            weight.data += torch.randn_like(weight) * 0.2
    return model.eval().requires_grad_(False)


def tiny_model(family):
    torch.manual_seed(1)
    return randomise(AutoModelForCausalLM.from_config(tiny_config(family)))


def save_with_tokenizer(folder, tokenizer):
    config = tiny_config("llama")
    config.vocab_size = len(tokenizer)
    torch.manual_seed(1)
    randomise(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tree_runner(model, cache_bytes=2**24, device=CPU, kernels=None):
    model = copy.deepcopy(model).to(device)
    speed_up(model)
    return TreeRunner(HookedModel(model, kernels), cache_bytes)


def reference_runner(model):
    return ReferenceRunner(copy.deepcopy(model))


def run_job(runner, prompts, chunk_tokens=512, namespace=""):
    return run_alone(runner, Job(prompts, namespace), chunk_tokens)


def with_scheduler(runner, scenario, batch_tokens=64):
    async def main():
        scheduler = Scheduler(runner, batch_tokens)
        try:
            return await asyncio.wait_for(scenario(scheduler), 60)
        finally:
            await scheduler.aclose()

    return asyncio.run(main())
