"""Suites for whole models: the demo's transformer, and a Llama that is trained in full or with LoRA."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import quantlib as ql
from quantlib.cli.bench import driver, inputs
from quantlib.cli.bench.baselines import baselines_for, may_fail
from quantlib.cli.bench.driver import MEMORY_AND_SPEED, Candidate, Case, Measurement, PeakMemory, Suite, Timing
from quantlib.cli.bench.inputs import RECIPES, random
from quantlib.cli.harness.models import Transformer, causal_head_loss, next_token_loss
from quantlib.cli.harness.timing import Thunk
from quantlib.modules.conversion.freeze import find_freezable

WIDTH, DEPTH, BATCH, CONTEXT = 4096, 4, 8, 2048
LLAMA_BATCH, LLAMA_CONTEXT = 2, 4096
LLAMA_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 128256,
}
LORA_RANK = 16

# Random layers amplify rounding errors: any FP8 leaves the first one's gradient about 35% from bf16's.
FP8_TOLERANCE = 0.5

LossFn = Callable[[Any, Tensor], Tensor]


def saved_mebibytes(forward: Callable[..., Tensor], *arguments: Tensor) -> float:
    """What a forward leaves allocated besides its output."""
    before = torch.cuda.memory_allocated()
    y = forward(*arguments)
    return (torch.cuda.memory_allocated() - before - y.untyped_storage().nbytes()) / 2**20


def _saved_tensor_rows() -> Iterator[Measurement]:
    x, weight = random(BATCH * CONTEXT, WIDTH), random(WIDTH, WIDTH).requires_grad_()
    held = {"bf16 (the tensor itself)": x.nbytes / 2**20}
    for name, recipe in RECIPES.items():
        with ql.fp8_recipe(recipe):
            ql.linear(x, weight)  # The first call also allocates cuBLASLt's workspace.
            held[name] = saved_mebibytes(ql.linear, x, weight)
    yield from driver.compare("saved input", held, "MiB", "memory")


def step_suite() -> Suite:
    """One layer's saved tensors; then the demo's transformer in bf16, eager, with fused AdamW."""
    yield from _saved_tensor_rows()
    with torch.device(inputs.DEVICE):
        model, windows = Transformer(WIDTH, DEPTH, CONTEXT).bfloat16(), torch.randint(256, (BATCH, CONTEXT + 1))
    ql.convert(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(block: ql.fp8_recipe) -> Tensor:
        with block:
            loss = next_token_loss(model, windows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    blocks = {"bf16": ql.fp8_recipe(enabled=False)} | {name: ql.fp8_recipe(recipe) for name, recipe in RECIPES.items()}
    steps = {name: partial(step, block) for name, block in blocks.items()}
    case = f"width {WIDTH}, {DEPTH} blocks, {BATCH} x {CONTEXT} tokens"
    yield Case(case, steps, 0.01, [PeakMemory(with_inputs=True), Timing()])


def _llama_case() -> str:
    width, layers = LLAMA_SIZES["hidden_size"], LLAMA_SIZES["num_hidden_layers"]
    return f"width {width}, {layers} layers, {LLAMA_BATCH} x {LLAMA_CONTEXT} tokens"


def _llama_and_tokens() -> tuple[Any, Tensor]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        **LLAMA_SIZES, max_position_embeddings=LLAMA_CONTEXT, tie_word_embeddings=False, use_cache=False
    )
    with torch.device(inputs.DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        return model, torch.randint(LLAMA_SIZES["vocab_size"], (LLAMA_BATCH, LLAMA_CONTEXT))


def shared_copy(model: Any) -> Any:
    """A copy that shares the model's parameters and config."""
    return copy.deepcopy(model, {id(shared): shared for shared in (*model.parameters(), model.config)})


def compile_layers(model: Any) -> Any:
    """Compile the layers, which share one graph. With `fullgraph`, too many recompiles are an error."""
    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=False)
    return model


def _fused_copy(model: Any, recipe: ql.BlockScaling, head: bool = True) -> Any:
    fused = shared_copy(model)
    ql.convert(fused, ql.BlockScaling(tile_wgrad=recipe.tile_wgrad, head=head), fuse=("head", "mlp", "qkv"))
    ql.convert(fused.model, recipe, fuse=())  # Whatever the head does, the layers have one recipe, and so one graph.
    return fused


def own_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def _loss_through(head: Callable[..., Tensor], model: Any, tokens: Tensor) -> Tensor:
    return head(model.model(tokens).last_hidden_state, model.lm_head.weight, tokens)


def compiled_loss(dynamic: bool = False) -> LossFn:
    return partial(_loss_through, torch.compile(causal_head_loss, fullgraph=True, dynamic=dynamic))


def check_llama_step(name: str, actual: Any, expected: Any, tolerance: float) -> None:
    """Compare a loss and a gradient."""
    driver.check_close(name, actual[:1], expected[:1], 0.01)
    driver.check_close(name, actual[1:], expected[1:], tolerance)
    # That tolerance alone would let a wrong factor pass.
    driver.check_close(name, [actual[1].norm()], [expected[1].norm()], 0.15)


def llama_step(
    loss_of: LossFn, model: Any, tokens: Tensor, autocast: bool = False, layer: int = 0, update: Thunk | None = None
) -> tuple[Tensor, Tensor]:
    """The loss, and a gradient in this `layer`, or in its adapter. It leaves no gradients for the next step."""
    with torch.autocast(inputs.DEVICE, torch.bfloat16) if autocast else contextlib.nullcontext():
        loss = loss_of(model, tokens)
    loss.backward()
    projection = model.model.layers[layer].self_attn.v_proj
    grad = (projection.lora_B["default"] if hasattr(projection, "lora_B") else projection).weight.grad
    if update is not None:
        update()
    model.zero_grad()
    return loss.detach(), grad


def llama_suite() -> Suite:
    """A step at the width of the 8B model, in bf16, without the optimizer.

    Those that are compiled have each decoder layer compiled; without quantlib, also the head with its loss.
    """
    torch.compiler.reset()  # Earlier graphs of the same functions would count towards the limit.
    model, tokens = _llama_and_tokens()
    tiled = ql.BlockScaling(tile_wgrad=True)

    def step(loss_of: LossFn, variant: Any) -> Thunk:
        return partial(llama_step, loss_of, variant, tokens)

    candidates: dict[str, Candidate | Thunk] = {
        "bf16, compiled": Candidate(step(compiled_loss(), compile_layers(shared_copy(model))), 0.15),
        "bf16": Candidate(step(own_loss, model), 0.15),
    }
    for name, make in baselines_for("llama").items():
        with may_fail(name):
            make((theirs := shared_copy(model)).model.layers)
            candidates[name] = Candidate(step(compiled_loss(), compile_layers(theirs)), optional=True)
    for name, recipe, head in (
        ("quantlib tile_wgrad, compiled", tiled, True),
        ("quantlib, compiled", ql.BlockScaling(), True),
        ("quantlib tile_wgrad, 16-bit head, compiled", tiled, False),
    ):
        candidates[name] = step(own_loss, compile_layers(_fused_copy(model, recipe, head)))
    candidates["quantlib tile_wgrad"] = step(own_loss, _fused_copy(model, tiled))
    yield Case(_llama_case(), candidates, FP8_TOLERANCE, MEMORY_AND_SPEED, step(own_loss, model), check_llama_step)


def with_lora(model: Any) -> Any:
    """A copy with adapters on all projections. It shares the base's weights."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(shared_copy(model), LoraConfig(r=LORA_RANK, target_modules="all-linear")).get_base_model()


def _compiled_with_lora(model: Any, fuse: tuple[str, ...]) -> Any:
    model = with_lora(model)
    if fuse:
        ql.convert(model, {"lm_head": ql.BlockScaling()}, fuse=fuse)
    return compile_layers(model)


def _layer_mebibytes(model: nn.Module) -> float:
    tensors = (tensor for layer in find_freezable(model) for tensor in (*layer.parameters(), *layer.buffers()))
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors) / 2**20


def lora_suite() -> Suite:
    """The `llama` suite's model and batch, with adapters on all projections and each decoder layer compiled."""
    torch.compiler.reset()
    (model, tokens), unfused_loss = _llama_and_tokens(), compiled_loss()
    ql.freeze(frozen := shared_copy(model), fuse=())
    sizes = {"bf16": _layer_mebibytes(model), "frozen": _layer_mebibytes(frozen)}
    yield from driver.compare("weights of the converted layers", sizes, "MiB", "memory")
    steps = {  # As `Trainer` does with `bf16=True`: float32 adapters under autocast.
        name: partial(llama_step, loss_of, _compiled_with_lora(base, fuse), tokens, autocast=True)
        for name, loss_of, base, fuse in (
            ("bf16", unfused_loss, model, ()),
            ("frozen", unfused_loss, frozen, ()),
            ("frozen, fused adapters", unfused_loss, frozen, ("lora",)),
            ("frozen, fused adapters and FP8 head", own_loss, frozen, ("lora", "head")),
        )
    }
    yield Case(f"rank {LORA_RANK}, {_llama_case()}", steps, FP8_TOLERANCE, MEMORY_AND_SPEED, check=check_llama_step)
