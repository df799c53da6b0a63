"""Small language models, built from their configs."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 99, "hidden_size": 144, "num_hidden_layers": 2, "num_attention_heads": 3}
TOKENS = torch.arange(26).view(2, 13) * 3


def build(kind, device="cpu", **options):
    if kind != "gpt2":
        options = {"intermediate_size": 200, "num_key_value_heads": 1, **options}
    config = transformers.AutoConfig.for_model(kind, **SIZES | options, bos_token_id=None, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def train_once(model, block, **arguments):
    torch.manual_seed(0)
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    with block:
        loss = model(tokens, **{"labels": tokens, **arguments}).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


# Mixtral's and DeepSeek-V3's take the fused path. Qwen3's width is ragged, and gpt-oss has its own gate, biases and
# transposed weights.
MIXTURES = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 72},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 128, "num_key_value_heads": 3, "q_lora_rank": 32, "kv_lora_rank": 32},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16},
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "intermediate_size": 136},
}


def mixture(kind, device="cpu", **options):
    """With experts that are large enough to matter, and biases that are not zero."""
    model = build(kind, device, **MIXTURES[kind] | options)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            torch.nn.init.normal_(parameter, std=0.08)
    return model
