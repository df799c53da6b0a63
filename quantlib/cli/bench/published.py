"""Suites for published models at their full sizes, with random weights: `convert`'s defaults beside the best bf16."""

import contextlib
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import quantlib as ql
from quantlib.cli.bench import inputs, moe
from quantlib.cli.bench.baselines import baselines_for, may_fail
from quantlib.cli.bench.driver import Candidate, Case, Measurement, PeakMemory, Suite, Timing, compare
from quantlib.cli.bench.models import (
    LossFn,
    check_llama_step,
    compile_layers,
    compiled_loss,
    llama_step,
    own_loss,
    shared_copy,
    with_lora,
)


class Sizes(NamedTuple):
    family: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    tie_word_embeddings: bool
    num_key_value_heads: int = 8
    head_dim: int = 128
    experts: Mapping[str, int] = {}  # A mixture's own settings.


_EXPERTS = moe.QWEN3 | {"norm_topk_prob": True}
MODELS = {
    "Qwen3-0.6B": Sizes("qwen3", 1024, 3072, 28, 16, 151936, True),
    "Qwen3-1.7B": Sizes("qwen3", 2048, 6144, 28, 16, 151936, True),
    "Qwen3-4B": Sizes("qwen3", 2560, 9728, 36, 32, 151936, True),
    "Llama 8B": Sizes("llama", 4096, 14336, 32, 32, 128256, False),
    # Half of its layers, which take 62 GB with their gradients.
    "Qwen3-30B-A3B, 24 layers": Sizes("qwen3_moe", 2048, 6144, 24, 32, 151936, False, 4, experts=_EXPERTS),
}
CONTEXT = 2048
# Each model's numbers of sequences, and whether the row counts in the geometric mean.
ROWS = {
    "Qwen3-0.6B": {2: False, 8: True},
    "Qwen3-1.7B": {1: False, 2: True, 4: True},
    "Qwen3-4B": {1: False, 2: True},
    "Llama 8B": {1: True, 2: True},
    "Qwen3-30B-A3B, 24 layers": {2: False},
}
# With random weights, FP8 leaves a gradient of Llama 8B 86% from bf16's, fused or not. An unrelated one is 141% off.
_TOLERANCE = 1.0
_OURS = {"quantlib": "auto", 'quantlib, fuse="all"': "all"}
_GENERATED_BATCH, _PROMPT, _NEW_TOKENS, _COMPILED_TOKENS = 8, 16, 16, 128
_BF16 = "bf16, compiled", "Liger", "bf16"


def _model(name: str, dtype: torch.dtype = torch.bfloat16, **changes: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    gc.collect()
    settings = MODELS[name]._asdict() | changes
    family, experts = settings.pop("family"), settings.pop("experts")
    config = AutoConfig.for_model(family, **settings | experts, use_cache=False)
    with torch.device(inputs.DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def _tokens(model: Any, sequences: int, length: int | None = None) -> Tensor:
    return torch.randint(model.config.vocab_size, (sequences, length or CONTEXT), device=inputs.DEVICE)


def _converted(model: Any, fuse: str, **options: bool) -> Any:
    ql.convert(converted := shared_copy(model), ql.BlockScaling(**options), fuse=fuse)  # type: ignore[arg-type]
    return converted


class _Variant(NamedTuple):
    """A candidate's model and loss, and the block that its whole step runs in."""

    loss_of: LossFn
    model: Any
    block: Any = contextlib.nullcontext()

    def run(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self.block:
            return step(self.loss_of, self.model, *arguments, **options)


def _eager_variants(model: Any, head_loss: LossFn) -> dict[str, _Variant]:
    """The candidates without compiled layers. Liger comes first, if it is installed."""
    variants = {}
    for name, patch in baselines_for("models").items():
        with may_fail(name):
            variants[name] = _Variant(head_loss, theirs := shared_copy(model), patch(theirs))
    ours = {name: _Variant(own_loss, _converted(model, fuse)) for name, fuse in _OURS.items()}
    return variants | {"bf16": _Variant(own_loss, model)} | ours


def _case(name: str, model: Any, sequences: int, metrics: Sequence[Timing | PeakMemory]) -> Case:
    torch.compiler.reset()  # Earlier rows' graphs would count towards the limit.
    tokens, head_loss = _tokens(model, sequences), compiled_loss()
    variants = {"bf16, compiled": _Variant(head_loss, compile_layers(shared_copy(model)))}
    variants |= _eager_variants(model, head_loss)
    for peer, make in baselines_for("llama").items():
        with may_fail(peer):
            make((theirs := shared_copy(model)).model.layers)
            variants[peer] = _Variant(head_loss, compile_layers(theirs))
    candidates = {
        key: Candidate(partial(variant.run, llama_step, tokens, layer=-1), optional=key not in (*_OURS, *_BF16[::2]))
        for key, variant in variants.items()
    }
    return Case(f"{name}, {tokens.numel()} tokens", candidates, _TOLERANCE, metrics, check=check_llama_step)


def _over_best_bf16(rows: list[Measurement]) -> Iterator[Measurement]:
    """Each row's speed and peak over those of its fastest bf16 candidate, and the means."""
    values, speeds = {(row.case, row.candidate): row.value or 0 for row in rows}, dict[str, list[float]]()
    for name, sequences in ((name, sequences) for name, counts in ROWS.items() for sequences in counts):
        case = f"{name}, {sequences * CONTEXT} tokens"
        best = min((key for key in _BF16 if (case, key) in values), key=lambda key: values[case, key])
        others = [key for found, key in values if found == case and key not in _BF16]
        yield from (
            timed := compare(f"{case}, over {best}", {k: values[case, k] for k in (best, *others)}, "ms", "speed")[1:]
        )
        peaks = {key: values[f"{case}, peak", key] for key in (best, *others)}
        yield from compare(f"{case}, peak over {best}", peaks, "MiB", "memory")[1:]
        for row in timed if ROWS[name][sequences] else ():
            speeds.setdefault(row.candidate, []).append(row.ratio)
    for key, ratios in speeds.items():
        yield Measurement(
            f"geometric mean of {len(ratios)} rows", key, None, "", statistics.geometric_mean(ratios), "speed"
        )


def _rows(*metrics: Timing | PeakMemory) -> Suite:
    for name, counts in ROWS.items():
        model = _model(name)
        for sequences in counts:
            yield _case(name, model, sequences, metrics)
        del model


def models_suite() -> Suite:
    """Forward and backward with labels, on bf16 weights, without the optimizer. quantlib's rows are eager."""
    yield from _rows(PeakMemory(), Timing())
    yield _over_best_bf16
    yield from _rows(Timing(", GPU busy", "busy"))  # Last, since launches may stay slower once the profiler has run.


def _eager_case(name: str, model: Any, step: Callable[[LossFn, Any], Any], dynamic: bool = False) -> Case:
    torch.compiler.reset()
    steps = {key: partial(variant.run, step) for key, variant in _eager_variants(model, compiled_loss(dynamic)).items()}
    return Case(name, steps, metrics=(PeakMemory(), Timing()))


def _saved_by_a_block(name: str) -> Iterator[Measurement]:
    """The memory that a second layer adds to what the model's body keeps for backward, for each token."""
    model, held = _model(name, num_hidden_layers=2), dict[str, float]()
    tokens = _tokens(model, 2)

    def body_bytes(_: LossFn, variant: Any, layers: int) -> int:
        variant.config.num_hidden_layers = layers
        before = torch.cuda.memory_allocated()
        return (variant.model(tokens), torch.cuda.memory_allocated() - before)[1]

    variants = _eager_variants(model, own_loss)
    variants["quantlib, fp8_activations"] = _Variant(own_loss, _converted(model, "auto", fp8_activations=True))
    for key, variant in variants.items():
        _, two, one = (variant.run(body_bytes, layers) for layers in (2, 2, 1))  # The first allocates workspaces.
        held[key] = (two - one) / tokens.numel() / 2**10
    yield from compare(f"{name}, saved by a block for each token", held, "KiB", "memory")


def variants_suite() -> Suite:
    """Other ways to train two of those models on two sequences, all eager."""
    small, large = "Qwen3-1.7B", "Llama 8B"
    yield from _saved_by_a_block(small)
    model = _model(small)
    tokens = _tokens(model, 2, 2 * CONTEXT)
    lengths = (CONTEXT + sign * distance for distance in itertools.cycle(range(1, CONTEXT // 4)) for sign in (1, -1))
    step = partial(llama_step, tokens=tokens[:, :CONTEXT].contiguous())

    def step_at_a_new_length(loss_of: LossFn, variant: Any) -> Any:
        return llama_step(loss_of, variant, tokens[:, : next(lengths)].contiguous())

    yield _eager_case(f"{small}, a new length on every step", model, step_at_a_new_length, dynamic=True)
    # cuDNN's attention builds a plan for each new shape, which takes longer than the step.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield _eager_case("the same without cuDNN's attention", model, step_at_a_new_length, dynamic=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    yield _eager_case(f"{small}, with fused AdamW", model, partial(step, update=optimizer.step))
    del optimizer
    yield _eager_case(f"{small}, float32 under autocast", model.float(), partial(step, autocast=True))
    del model
    (model := _model(large)).gradient_checkpointing_enable()
    yield _eager_case(f"{large}, gradient checkpointing", model, partial(llama_step, tokens=_tokens(model, 2)))


def _mebibytes(model: Any) -> float:
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()) / 2**20


def _with_the_weights(weights: dict[str, float], rows: list[Measurement]) -> list[Measurement]:
    peaks = {row.candidate: (row.value or 0) + weights[row.candidate] for row in rows if row.compared == "memory"}
    return compare("its peak with the weights", peaks, "MiB", "memory")


def frozen_suite() -> Suite:
    """Llama 8B after `freeze`, all eager: a LoRA step on two sequences under autocast, and generation."""
    torch.compiler.reset()
    model, variants = _model("Llama 8B"), {}
    ql.freeze(frozen := shared_copy(model))
    for name, patch in baselines_for("models").items():
        with may_fail(name):
            variants[name] = _Variant(compiled_loss(), theirs := with_lora(model), patch(theirs))
    variants |= {"bf16": _Variant(own_loss, with_lora(model)), "quantlib": _Variant(own_loss, with_lora(frozen))}
    step = partial(llama_step, tokens=_tokens(model, 2), autocast=True, layer=-1)
    steps = {name: partial(variant.run, step) for name, variant in variants.items()}
    yield Case("a LoRA step", steps, _TOLERANCE, (PeakMemory(), Timing()), check=check_llama_step)
    yield partial(_with_the_weights, {name: _mebibytes(variant.model) for name, variant in variants.items()})
    del variants, steps

    yield _generation_case("generate()", model, frozen)


def _generation_case(name: str, model: Any, frozen: Any, new_tokens: int = _NEW_TOKENS, **options: Any) -> Case:
    prompt = _tokens(model, _GENERATED_BATCH, _PROMPT)
    options |= {"do_sample": False, "use_cache": True, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    calls = {
        key: partial(own.eval().generate, prompt, **options) for key, own in (("bf16", model), ("quantlib", frozen))
    }
    return Case(f"{name}, batch {_GENERATED_BATCH}, each token", calls, metrics=[Timing(per=new_tokens)])


def static_cache_suite() -> Suite:
    """That model with a static cache, for which `generate` compiles the step and replays a CUDA graph."""
    torch.compiler.reset()
    ql.freeze(frozen := shared_copy(model := _model("Llama 8B")))
    yield _generation_case("compiled generate()", model, frozen, _COMPILED_TOKENS, cache_implementation="static")
