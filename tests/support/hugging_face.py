"""Small language models, built from their configs."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 99, "hidden_size": 144, "num_hidden_layers": 2, "num_attention_heads": 3}
TOKENS = torch.arange(26).view(2, 13) * 3


def build(kind, device="cpu", **options):
    if kind != "gpt2":
        options = {"intermediate_size": 200, "num_key_value_heads": 1, **options}
    config = transformers.AutoConfig.for_model(kind, **SIZES, bos_token_id=None, eos_token_id=None, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def train_once(model, block, **arguments):
    torch.manual_seed(0)
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    with block:
        loss = model(tokens, **{"labels": tokens, **arguments}).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]
