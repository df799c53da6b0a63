"""A fused head whose weight is whole only inside its own call: under Accelerate's FSDP2, and under ZeRO-3."""

import copy
import importlib.util
import math
import os
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import quantlib as ql
from quantlib._compat.distributed import is_fsdp2_unit
from tests.support.hugging_face import TOKENS, build, transformers
from tests.support.parallel import assert_matches, full, train
from tests.support.ranks import World

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
RECIPE = ql.BlockScaling(head=False)  # The layers would amplify an FP8 head's differences.
long = pytest.mark.long


def prepare_fsdp2(mesh, model):
    """As `Accelerator.prepare` does on GPUs. An `Accelerator` on CPUs takes no FSDP plugin."""
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    known = {"state": SimpleNamespace(fsdp_plugin=plugin), "mixed_precision": "no", "device": torch.device("cpu")}
    accelerate.utils.fsdp2_prepare_model(SimpleNamespace(**known, is_main_process=mesh.get_rank() == 0), model)
    assert is_fsdp2_unit(model.get_output_embeddings())


def resharding(mesh, model):
    for module in (model.lm_head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


def own_rows(mesh):
    return TOKENS if mesh is None else TOKENS.chunk(2)[mesh.get_rank()]


def trained(mesh, model, shard=None):
    """Each rank has its own row, of as many labels."""
    model, tokens = copy.deepcopy(model), own_rows(mesh)
    if mesh is not None:
        shard(mesh, model)

    def backward(step):
        output = model(tokens, labels=tokens)
        assert (output.logits is None) == (mesh is not None)
        output.loss.backward()
        return {}

    return train(model, backward, 2)


@pytest.mark.parametrize(
    ("shard", "tied", "adapted"),
    [
        (prepare_fsdp2, True, None),
        pytest.param(prepare_fsdp2, False, None, marks=long),
        pytest.param(prepare_fsdp2, False, {"modules_to_save": ["lm_head"]}, marks=long),
        pytest.param(resharding, False, None, marks=long),
    ],
    ids=["tied", "untied", "modules_to_save", "resharding"],
)
def test_a_head_that_is_an_fsdp2_unit_trains_as_the_stock_model_does(shard, tied, adapted):
    stock = build("llama", tie_word_embeddings=tied, num_hidden_layers=1, use_cache=False)
    if adapted:
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, **adapted)
        stock = peft.get_peft_model(stock, config)
    ql.convert(fused := copy.deepcopy(stock), fuse="head")
    assert_matches(World("gloo", 2).run(trained, fused, shard), trained(None, stock), 1e-4)


def with_output_dtype(mesh, model):
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    fully_shard(model, mesh=mesh)
    (loss := model(TOKENS, labels=TOKENS).loss).backward()
    return loss.detach(), full(model.lm_head.weight.grad)


@long
def test_the_heads_output_dtype_does_not_round_the_loss():
    ql.convert(model := build("llama", num_hidden_layers=1), fuse="head")
    results = World("gloo", 2).run(with_output_dtype, model)[0]
    (loss := model(TOKENS, labels=TOKENS).loss).backward()
    torch.testing.assert_close(results, (loss.detach(), model.lm_head.weight.grad))


def initialize_zero_3(mesh, model):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(mesh.get_rank()), RANK=str(mesh.get_rank()), WORLD_SIZE="2")
    import deepspeed
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # It would compile its own all-reduce.
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero |= {"reduce_bucket_size": 10**5, "stage3_prefetch_bucket_size": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD([part for part in model.parameters() if part.requires_grad], lr=0.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"gradient_clipping": 0.0})[0]


def zero_3_gradients(mesh, model):
    engine, tokens = initialize_zero_3(mesh, model), own_rows(mesh)
    from deepspeed.utils import safe_get_full_grad

    for _ in range(3):  # From the second step on, it follows the order of modules that it has recorded.
        output = engine(tokens, labels=tokens)
        assert output.logits is None
        engine.backward(output.loss)
        found = {
            name: safe_get_full_grad(part).clone() for name, part in model.named_parameters() if part.requires_grad
        }
        engine.step()
    assert all(part.numel() == 0 for part in model.parameters())
    return {f"gradient {name}": value for name, value in found.items()}


needs_deepspeed = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")


@long
@needs_deepspeed
@pytest.mark.parametrize(
    ("tied", "adapted"),
    [(False, None), (True, None), (False, {"modules_to_save": ["lm_head"]})],
    ids=["untied", "tied", "modules_to_save"],
)
def test_zero_3_gives_the_stock_models_gradients(tied, adapted):
    stock = build("llama", tie_word_embeddings=tied, num_hidden_layers=1, use_cache=False)
    if adapted:
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, **adapted)
        stock = peft.get_peft_model(stock, config)
    ql.convert(fused := copy.deepcopy(stock), fuse="head")
    expected = {name: value for name, value in trained(None, stock).items() if name.startswith("gradient")}
    assert_matches(World("gloo", 2).run(zero_3_gradients, fused), expected, 1e-4)


def dpo_step(mesh, folder, way):
    """The reference is sharded before `convert_trainer` and the policy after it, as in TRL."""
    from tests.support.trainers import make_trainer

    trainer = make_trainer("DPO", transformers.AutoModelForCausalLM.from_pretrained(folder), folder)
    shard = {"ZeRO-3": initialize_zero_3}.get(way, prepare_fsdp2) if mesh else lambda *_: None
    trainer.ref_model = shard(mesh, trainer.ref_model) or trainer.ref_model
    ql.convert_trainer(trainer, RECIPE)
    engine = shard(mesh, trainer.model.train())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fused head" if way == "ZeRO-3" else "A fused|.*fused head")
        loss = trainer.compute_loss(engine or trainer.model, trainer.data_collator(list(trainer.train_dataset)))
        loss.backward() if engine is None else engine.backward(loss)
    if engine is not None:
        from deepspeed.utils import safe_get_full_grad
    gradient = (lambda part: full(part.grad)) if engine is None else safe_get_full_grad
    return loss.item(), {f"gradient {name}": gradient(part) for name, part in trainer.model.named_parameters()}


@long
@pytest.mark.parametrize("way", ["FSDP2", "bf16", pytest.param("ZeRO-3", marks=needs_deepspeed)])
def test_sharded_dpo_starts_at_ln_2_with_the_gradients_of_one_process(tmp_path, way):
    from tests.support.trainers import published

    published(tmp_path, dtype=torch.bfloat16 if way == "bf16" else torch.float32)
    losses, records = zip(*World("gloo", 2).run(dpo_step, tmp_path, way), strict=True)
    assert losses == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert_matches(records, dpo_step(None, tmp_path, way)[1], 1e-3)
