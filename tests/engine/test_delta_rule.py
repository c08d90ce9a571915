import pytest
import torch
from torch.nn.functional import normalize

from scorer_service.engine.hooks.delta_rule import Packing, fla_delta_rule, torch_delta_rule


def inputs(tokens, size, device="cpu"):
    torch.manual_seed(tokens)
    query, key, value = torch.randn(3, tokens, 4, size, device=device)
    g = -torch.rand(tokens, 4, device=device) * torch.tensor([0.01, 0.1, 1, 30], device=device)
    beta, state = torch.rand(tokens, 4, device=device), torch.randn(4, size, size, device=device)
    return normalize(query, dim=-1), normalize(key, dim=-1), value, g, beta, state


def token_by_token(query, key, value, g, beta, state):
    outputs = []
    for q, k, v, log_decay, rate in zip(query, key, value, g, beta, strict=True):
        state = state * log_decay.exp()[:, None, None]
        correction = rate[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
        state = state + torch.einsum("hk,hv->hkv", k, correction)
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    return torch.stack(outputs), state


def packed_and_expected(rule, lengths, size, device="cpu"):
    runs = [inputs(tokens, size, device) for tokens in lengths]
    *by_token, starts = zip(*runs, strict=True)
    outputs, ends = zip(*(token_by_token(*run) for run in runs), strict=True)
    packing = Packing.of(lengths, torch.device(device))
    found = rule(*map(torch.cat, by_token), torch.stack(starts), packing)
    return found, (torch.cat(outputs), torch.stack(ends))


def test_blocks_equal_the_recurrence():
    both = packed_and_expected(torch_delta_rule, [1, 31, 32, 33, 64, 65, 200], 16)
    torch.testing.assert_close(*both, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_flash_linear_attention_equals_the_recurrence_in_bfloat16():
    pytest.importorskip("fla")
    both = packed_and_expected(fla_delta_rule, [1, 65, 200], 128, "cuda")
    torch.testing.assert_close(*both, atol=0.03, rtol=0.03, check_dtype=False)
