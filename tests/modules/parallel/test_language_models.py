"""Hugging Face models under the documented plan, and in inference mode with weights that are gathered in FP8."""

import copy
import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import quantlib as ql
from tests.support.hugging_face import TOKENS, build, mixture
from tests.support.parallel import assert_matches, own_copy, train
from tests.support.ranks import World, on_ranks


def language_model(kind):
    """Each of two ranks gets whole blocks."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    return build(kind, **heads, intermediate_size=256, tie_word_embeddings=True, use_cache=False)


def plan(head_norms=False):
    styles = {
        "model.embed_tokens": ql.VocabParallel(sequence_dim=1),
        "model.layers.*.*layernorm": SequenceParallel(),
        "model.layers.*.self_attn": ql.AllGatherGemm("q_proj", "k_proj", "v_proj"),
        "model.layers.*.self_attn.o_proj": ql.GemmReduceScatter(use_local_output=False),
        "model.layers.*.mlp": ql.AllGatherGemm("gate_proj", "up_proj"),
        "model.layers.*.mlp.down_proj": ql.GemmReduceScatter(use_local_output=False),
        "model.norm": SequenceParallel(),
        "lm_head": ql.VocabParallel(),
    }
    norms = {"model.layers.*.self_attn.[qk]_norm": SequenceParallel(sequence_dim=2, use_local_output=True)}
    return styles | norms if head_norms else styles


def trained(mesh, model, head_norms=False):
    model = copy.deepcopy(model)
    if mesh is not None:
        parallelize_module(model, mesh, plan(head_norms))

    def backward(step):
        output = model(TOKENS, labels=TOKENS)
        output.loss.backward()
        return {"loss": output.loss}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record = train(model, backward, 1)
    assert model(TOKENS).logits._base is None
    return record, [str(warning.message) for warning in caught if "AllGatherGemm" in str(warning.message)]


@pytest.mark.parametrize(("kind", "head_norms"), [("llama", False), ("qwen3", False), ("qwen3", True)])
def test_the_documented_plan_trains_as_one_process_does(kind, head_norms):
    model, world = language_model(kind), World("gloo", 2)
    ql.convert(model, ql.BlockScaling(head=False), fuse="head")  # The layers would amplify an FP8 head's differences.
    records, messages = zip(*world.run(trained, model, head_norms), strict=True)
    assert_matches(records, trained(None, model)[0], world.bound)
    assert messages == ([], [])


def evaluated(mesh, model, styled):
    model = copy.deepcopy(model).eval()
    grid = init_device_mesh("cpu", (1, 2) if styled else (2, 1), mesh_dim_names=("dp", "tp"))
    if styled:
        parallelize_module(model, grid["tp"], plan())
    for module in (*model.base_model.get_submodule("h" if hasattr(model, "transformer") else "layers"), model):
        fully_shard(module, mesh=grid["dp"])
    expected = model(TOKENS).logits
    expected.sum().backward()
    with torch.inference_mode():
        logits = model(TOKENS).logits
    model(TOKENS).logits.sum().backward()
    return logits.clone(), expected.detach()


@pytest.mark.parametrize("kind", ["fused MLP", "gpt2", "gpt_oss", "styled"])
def test_inference_mode_between_two_steps(kind):
    others = {"gpt2": lambda: build("gpt2", n_inner=256), "gpt_oss": lambda: mixture("gpt_oss")}
    model = others[kind]() if kind in others else language_model("llama")
    ql.convert(model, ql.BlockScaling(), fuse="mlp" if kind == "fused MLP" else (), fp8_all_gather=True)
    for logits, expected in World("gloo", 2).run(evaluated, model, kind == "styled"):
        assert torch.equal(logits, expected)


def data_parallel(mesh, model, way):
    """Each rank has the same batch, so the mean of their gradients is one process's."""
    model = copy.deepcopy(model) if mesh is None else own_copy(model, mesh)
    wrapped, tokens = DistributedDataParallel(model) if way == "DDP" else model, TOKENS.to(model.device)
    for module in (*model.model.layers, model) if way.startswith("FSDP2") else ():
        fully_shard(module, mesh=mesh)

    def backward(step):
        (loss := wrapped(tokens, labels=tokens).loss).backward()
        return {"loss": loss}

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A fused|fp8_all_gather")
        return train(wrapped, backward, 1 if way.endswith("FP8") else 2)


@on_ranks(2)
@pytest.mark.parametrize("way", ["DDP", "FSDP2", "FSDP2 in FP8"])
def test_fused_blocks_train_as_on_one_process(world, way):
    model = language_model("qwen3")
    assert "fused block" in str(ql.convert(model, ql.BlockScaling(), fp8_all_gather=way.endswith("FP8")))
    expected = data_parallel(None, copy.deepcopy(model).to(world.device), "in FP8" if way.endswith("FP8") else "")
    assert_matches(world.run(data_parallel, model, way), expected, 0.08 if way.endswith("FP8") else world.bound)


def test_fused_blocks_under_the_documented_plan_run_module_by_module():
    model, world = language_model("qwen3"), World("gloo", 2)
    ql.convert(unfused := copy.deepcopy(model), ql.BlockScaling(head=False), fuse="head")
    ql.convert(model, ql.BlockScaling(head=False), fuse="all")
    assert_matches([record for record, _ in world.run(trained, model)], trained(None, unfused)[0], world.bound)
