"""Generation through fused blocks, eager and compiled."""

import copy

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import quantlib as ql
from quantlib.launch import intercept_launches
from tests.support.data import relative_error
from tests.support.fusion import Ops
from tests.support.hugging_face import build
from tests.support.targets import GPUS, pretend

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}


def frozen(kind="llama", device="cpu", **options):
    torch.manual_seed(0)
    model = build(kind, device, **SIZES, **options).bfloat16().eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    ql.freeze(model)
    return model


@torch.no_grad()
def decode(model, static=False, step=None):
    """The logits of three tokens that follow a prompt, each from a cache."""
    tokens = torch.randint(99, (3, 8), generator=torch.Generator().manual_seed(0)).to(model.device)
    cache = transformers.StaticCache(model.config, 8) if static else transformers.DynamicCache(config=model.config)
    model(tokens[:, :5], past_key_values=cache, use_cache=True)
    step = model if step is None else step
    steps = [token.clone(memory_format=torch.contiguous_format) for token in tokens[:, 5:].split(1, 1)]
    return torch.cat([step(token, past_key_values=cache, use_cache=True).logits.clone() for token in steps], 1)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_stacked_frozen_weights_decode_as_separate_ones(plain_device, kind, static):
    model = frozen(kind, plain_device)
    with Ops() as ops:
        logits = decode(model, static)
    assert ops.counts["gemm_stacked"] == 3 * 2 * 2
    ql.revert(unfused := copy.deepcopy(model))
    exact = decode(unfused, static)
    ql.freeze(unfused, fuse=())
    assert relative_error(logits, exact) < 1.3 * relative_error(decode(unfused, static), exact) < 0.3


def test_a_layer_decodes_in_nine_launches_besides_attention():
    pytest.importorskip("triton")
    model, requests = frozen(), []
    with pretend(GPUS["sm_90"]), intercept_launches(requests.append), torch.no_grad():
        model(torch.zeros(8, 1, dtype=torch.long))
    layer = "rms_norm small_m rotary strip small_m rms_norm small_m gated_strip small_m"
    assert [request.launch.kernel.__name__.removesuffix("_kernel") for request in requests] == 2 * layer.split()


def compiled(model, graphs):
    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return aot_autograd(fw_compiler=lambda forward, _: forward)(graph, inputs)

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


def rotations(graph):
    return graph.count("quantlib.rotary.default")


@pytest.mark.parametrize(
    "weights", ["frozen", *[pytest.param(kind, marks=pytest.mark.long) for kind in ("trainable", "adapters")]]
)
def test_compiled_decoding_is_one_graph_of_the_fused_halves(plain_device, weights):
    model, graphs = frozen("qwen3", plain_device), []
    if weights == "frozen":
        model(torch.ones(1, 2, dtype=torch.long, device=plain_device), output_hidden_states=True)  # It leaves hooks.
    elif weights == "trainable":
        ql.revert(model)
        ql.convert(model, ql.BlockScaling())
    elif weights == "adapters":
        peft = pytest.importorskip("peft")
        options = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, options).get_base_model().eval()
    assert torch.equal(decode(model, True, compiled(model, graphs)), decode(model, True))
    assert [*map(rotations, graphs)] == [2]


@pytest.mark.long
def test_compiled_decoding_follows_a_hook_and_a_patched_rotation(monkeypatch):
    model, graphs = frozen(), []
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda module, args, output: 3 * output)
    step = compiled(model, graphs)
    with pytest.warns(UserWarning, match="module by module"):
        assert torch.equal(decode(model, True, step), decode(model, True))
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: 2 * x)
    with pytest.warns(UserWarning, match="rotate_half"):
        assert torch.equal(decode(model, True, step), decode(model, True))
    assert [*map(rotations, graphs)] == [1, 0]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*module by module")
def test_compiled_decoding_follows_a_new_forward_and_a_new_recipe(monkeypatch):
    model, graphs = frozen(num_hidden_layers=2), []
    step, layer = compiled(model, graphs), model.model.layers[1]
    seen = [decode(model, True, step)]

    def check():
        seen.append(decode(model, True, step))
        assert torch.equal(seen[-1], decode(model, True))
        assert not torch.equal(seen[-1], seen[-2])

    for part in (layer.mlp.act_fn, layer.self_attn.v_proj, layer.input_layernorm):
        part.forward = lambda x, own=part.forward: 3 * own(x)
        check()
        del part.forward
    layer.self_attn.o_proj.recipe = ql.BlockScaling(pow2=not layer.self_attn.o_proj.recipe.pow2)
    seen.append(seen[0])
    check()
    monkeypatch.setattr(type(layer.input_layernorm), "forward", lambda self, x: 2 * x)
    check()


@pytest.mark.long
def test_an_equal_recipe_needs_no_new_graph():
    model, graphs = frozen(num_hidden_layers=1), []
    step, counts = compiled(model, graphs), []
    for _ in range(2):
        ql.revert(model)
        ql.freeze(model, ql.BlockScaling())
        decode(model, True, step)
        counts.append(len(graphs))
    model.model.layers[0].self_attn.o_proj.recipe = ql.BlockScaling()
    decode(model, True, step)
    assert counts == [len(graphs)] * 2
    twin = copy.deepcopy(model)
    assert twin.model.layers[0].self_attn.o_proj.recipe is model.model.layers[0].self_attn.o_proj.recipe


@pytest.mark.long
def test_compiled_decoding_follows_new_weights_and_adapters():
    peft, model, graphs = pytest.importorskip("peft"), frozen(num_hidden_layers=1), []
    step, attention = compiled(model, graphs), model.model.layers[0].self_attn
    before = decode(model, True, step)
    attention.k_proj.weight, attention.v_proj.weight = attention.v_proj.weight, attention.k_proj.weight
    assert torch.equal(swapped := decode(model, True, step), decode(model, True))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()
    assert torch.equal(adapted := decode(model, True, step), decode(model, True))
    ql.revert(model)
    assert torch.equal(decode(model, True, step), decode(model, True))
    assert not torch.equal(before, swapped)
    assert not torch.equal(swapped, adapted)


@pytest.mark.long
@pytest.mark.parametrize("weights", ["frozen", "trainable"])
def test_a_model_compiles_with_dynamic_sizes_from_the_start(weights):
    model = frozen(num_hidden_layers=1)
    if weights == "trainable":
        ql.revert(model)
        ql.convert(model, ql.BlockScaling())
    torch.compiler.reset()
    step, tokens = torch.compile(model, backend="eager", fullgraph=True, dynamic=True), torch.randint(99, (3, 9))
    with torch.no_grad():
        for given in (tokens, tokens[:, :1]):
            assert relative_error(step(given, use_cache=False).logits, model(given, use_cache=False).logits) < 0.1


@pytest.mark.long
@pytest.mark.parametrize("adapters", [False, True])
def test_attention_alone_parts_cached_decoding_from_the_training_forward(adapters):
    def in_float64(module, q, k, v, mask, **options):
        return attentions["sdpa"](module, q.double(), k.double(), v.double(), mask, **options)[0].to(q.dtype), None

    attentions, model = transformers.AttentionInterface(), frozen("qwen3")
    transformers.AttentionInterface.register("float64", in_float64)
    transformers.AttentionMaskInterface.register("float64", transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation("float64")
    if adapters:
        peft = pytest.importorskip("peft")
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tokens, states = torch.randint(99, (3, 8), generator=torch.Generator().manual_seed(0)), []
    model.lm_head.register_forward_pre_hook(lambda _, args: states.append(args[0]))
    decode(model), model(tokens)
    assert torch.equal(torch.cat(states[:-1], 1), states[-1])


@pytest.mark.gpu
@pytest.mark.long
def test_generation_with_a_static_cache_replays_a_cuda_graph():
    model, prompt = frozen(device="cuda"), torch.randint(99, (3, 5), device="cuda")
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static", "do_sample": False, "use_cache": True, "pad_token_id": 0}
    torch.compiler.reset()
    eager = model.generate(prompt, disable_compile=True, **options)
    for _ in range(3):
        before = ql.launch.launches.total()
        output = model.generate(prompt, **options)
    # Of five steps, only one that is recorded for a new cache counts, besides the prompt.
    assert ql.launch.launches.total() - before <= 2 * (7 + 4)
    assert relative_error(output.logits[1], eager.logits[1]) < 0.05
