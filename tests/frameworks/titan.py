"""torchtitan's own `Trainer` on a CPU, for which it needs a device module, an attention and its test assets."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.tools import utils

from quantlib.launch import launches

# The rest of torchtitan copies these two on import.
utils.device_type = "cpu"
utils.device_module = mock.MagicMock(
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda *_: "cpu",
    get_device_properties=lambda *_: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda *_: defaultdict(int),
)

from torchtitan.models.common.attention import Attention, InnerAttention  # noqa: E402
from torchtitan.models.common.linear import Linear  # noqa: E402

STEPS, TOKENS = 3, 64


class CausalAttention(InnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
        heads = (part.transpose(0, 1) for part in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(*heads, is_causal=True, **options).transpose(0, 1)


def write_assets(folder):
    """The tokenizer and the text that the debug models read in torchtitan's checkout."""
    words = ["<s>", "</s>", *map(str, range(30))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "c4_test"):
        (folder / "tests/assets" / name).mkdir(parents=True)
    tokenizer.save(str(folder / "tests/assets/tokenizer/tokenizer.json"))
    (folder / "tests/assets/tokenizer/tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (folder / "tests/assets/c4_test/data.json").write_text(f"{json.dumps({'text': ' '.join(words[2:])})}\n" * 40)


def train(config, folder):
    """Each step's loss, and the number of FP8 GEMMs."""
    _clear_sharding_prop_cache()  # It would hand out the meshes of an earlier run.
    os.chdir(folder)
    os.environ["LOCAL_RANK"] = "0"
    config.model.local_compile.regions = []
    for _, attention, *_ in config.model.traverse(Attention.Config):
        attention.inner_attention = CausalAttention.Config(sharding_config=attention.inner_attention.sharding_config)
    for _, layer, *_ in config.model.traverse(Linear.Config):
        layer.inplace_wgrad_accum = False  # It needs a GPU's `mm`.
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = STEPS, TOKENS
    config.training.disable_accelerator_graphs, config.debug.seed = True, 0
    trainer, losses, before = config.build(), [], launches.total()
    (model,) = trainer.engine.model_parts
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other.
    with mock.patch.object(trainer.metrics_processor, "log_async", lambda _, loss, *a, **k: losses.append(float(loss))):
        trainer.train()
    trainer.close()
    return SimpleNamespace(losses=losses, gemms=launches.total() - before)
