"""Training under Accelerate and DeepSpeed on two CPU processes, and the same training in one."""

import contextlib
import os
import traceback
import warnings
from types import SimpleNamespace

import peft
import torch
from torch import nn

import quantlib as ql
from quantlib.launch import launches
from tests.support.hugging_face import TOKENS, build, mixture
from tests.support.parallel import full

RECIPE = ql.BlockScaling(head=False)  # The layers would amplify an FP8 head's differences.
STEPS, RATE = 3, 0.1  # A weight that stayed quantized from an earlier step would show.
_SMALL = {"num_hidden_layers": 1, "use_cache": False}


class OwnLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.projection = nn.Embedding(99, 128), ql.RMSNormLinear(128, 128, return_residual=True)
        self.mlp, self.experts = ql.RMSNormMLP(128, 200), ql.GroupedLinear(2, 128, 128)
        self.head = ql.LinearCrossEntropy(128, 99)

    def forward(self, tokens, labels):
        x = self.mlp(torch.add(*self.projection(self.embedding(tokens))))[0]
        return {"loss": self.head(self.experts(x, torch.tensor([5, len(x)], dtype=torch.int32)), labels[0])}


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.update = nn.Embedding(99, 32), ql.TriangleMultiplicativeUpdate(32)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        return {"loss": (self.update(x[:, :, None] + x[:, None]) - 1).square().mean()}


def _lora(frozen):
    model = build("llama", **_SMALL)
    if frozen:
        ql.freeze(model)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


MODELS = {
    "llama": lambda: build("llama", intermediate_size=256, **_SMALL),
    "phi3": lambda: build("phi3", intermediate_size=128, pad_token_id=None, **_SMALL),
    "mixtral": lambda: mixture("mixtral", **_SMALL),
    "gpt_oss": lambda: mixture("gpt_oss", **_SMALL),
    "own layers": OwnLayers,
    "triangle": Pairs,
    "lora": lambda: _lora(False),
    "frozen": lambda: _lora(True),
}


def seeded(name):
    torch.manual_seed(0)
    return MODELS[name]()


def convert(model, **options):
    return str(ql.convert(model, RECIPE, fuse="all", **options))


def trained(model):
    named = ((name.replace("._checkpoint_wrapped_module", ""), part) for name, part in model.named_parameters())
    return {name: part for name, part in named if part.requires_grad}


def sgd(model):
    return torch.optim.SGD(trained(model).values(), lr=RATE)


def record(name, model, step, gradient=lambda part: full(part.grad), weight=full):
    """The losses, the first gradients and the weights' changes. `step` yields its loss before the optimizer steps."""
    before, values, losses, gemms = trained(seeded(name)), {}, [], launches.total()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for index in range(STEPS):
            for loss in step():
                losses.append(loss.item())
                values |= {} if index else {f"gradient {key}": gradient(part) for key, part in trained(model).items()}
    values |= {f"update {key}": weight(part) - before[key].detach() for key, part in trained(model).items()}
    messages = [str(warning.message) for warning in warned]
    return SimpleNamespace(values=values, losses=losses, gemms=launches.total() - gemms, warnings=messages)


def alone(name):
    """One process takes each rank's row as a micro-batch."""
    report, optimizer = convert(model := seeded(name)), sgd(model)

    def step():
        losses = [model(row, labels=row)["loss"] for row in TOKENS.chunk(2)]
        (loss := sum(losses) / 2).backward()
        yield loss
        optimizer.step()
        optimizer.zero_grad()

    return SimpleNamespace(**vars(record(name, model, step)), report=report)


def as_if_launched(mesh):
    """The variables that a launcher sets."""
    rank = str(mesh.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT="0", OMP_NUM_THREADS="1")  # The process group exists already.


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # It would compile its own all-reduce.
    return deepspeed


def zero_config(stage):
    """At stage 3, every parameter is partitioned again as soon as its module has run."""
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero |= {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5, "stage3_prefetch_bucket_size": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    return config | {"zero_optimization": zero}


def under_zero(mesh, name, stage, way):
    deepspeed, config = import_deepspeed(), zero_config(stage)
    model, row = seeded(name), TOKENS.chunk(2)[mesh.get_rank()]
    if way == "zero.Init":
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=torch.float32)
    report = None if way == "converted later" else convert(model)
    if way == "leaves":
        fused = ("DecoderLayer", "RMSNormMLP", "RMSNormLinear", "Update")
        kinds = [type(part) for part in model.modules() if type(part).__name__.endswith(fused)]
        deepspeed.utils.set_z3_leaf_modules(model, kinds)
    engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
    report = report or convert(model)

    def step():
        engine.backward(loss := engine(row, labels=row)["loss"])
        yield loss
        engine.step()

    def gradient(part):
        return full(deepspeed.utils.safe_get_full_grad(part))

    with ql.quantize_once(model) if way == "quantize_once" else contextlib.nullcontext():
        found = record(name, model, step, gradient, lambda part: full(deepspeed.utils.safe_get_full_fp32_param(part)))
    assert all(part.numel() == 0 for part in model.parameters()) == (stage == 3)
    return SimpleNamespace(**vars(found), report=report)


@contextlib.contextmanager
def accelerate_on_cpus(**environment):
    """Accelerate shards only if it counts GPUs, so it is told that the two processes are such."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState, GradientState

    before = dict(os.environ)
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    os.environ.update(environment)
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.clear()
        os.environ.update(before)


def under_fsdp2(mesh, name, way):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    with accelerate_on_cpus():
        options = {"activation_checkpointing": way == "checkpointing", "auto_wrap_policy": "transformer_based_wrap"}
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, **options))
        model, row = seeded(name), TOKENS.chunk(2)[mesh.get_rank()]
        convert(model, fp8_all_gather=way == "fp8_all_gather")
        model, optimizer = accelerator.prepare(model, sgd(model))
        assert all(hasattr(part, "device_mesh") for part in model.parameters())

        def step():
            accelerator.backward(loss := model(row, labels=row)["loss"])
            yield loss
            optimizer.step()
            optimizer.zero_grad()

        return record(name, model, step)


def run_each(mesh, jobs):
    """Each job's result or traceback, since starting the ranks takes longer than all the jobs."""
    as_if_launched(mesh)
    results = {}
    for function, *arguments in jobs:
        try:
            results[(function, *arguments)] = function(mesh, *arguments)
        except Exception:
            results[(function, *arguments)] = traceback.format_exc()
    return results
