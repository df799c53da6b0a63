"""Train a small Llama in FP8 with FSDP2 and tensor parallelism: on GPUs with NCCL, or on a CPU with gloo.

torchrun --standalone --nproc-per-node 4 docs/examples/torchrun_llama.py --tp 2
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import quantlib as ql

VOCABULARY, LENGTH = 257, 64


def parallelize(model: LlamaForCausalLM, mesh: DeviceMesh) -> None:
    """Between the layers, each rank holds its part of the sequence as a DTensor, whose shape is the full one."""
    plan = {
        "model.embed_tokens": ql.VocabParallel(sequence_dim=1),
        "model.layers.*.*layernorm": SequenceParallel(),
        "model.layers.*.self_attn": ql.AllGatherGemm("q_proj", "k_proj", "v_proj"),
        "model.layers.*.self_attn.o_proj": ql.GemmReduceScatter(use_local_output=False),
        "model.layers.*.mlp": ql.AllGatherGemm("gate_proj", "up_proj"),
        "model.layers.*.mlp.down_proj": ql.GemmReduceScatter(use_local_output=False),
        "model.norm": SequenceParallel(),
        "lm_head": ql.VocabParallel(),
    }
    parallelize_module(model, mesh["tp"], plan)
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else None  # Most CPUs are slow in bfloat16.
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype, torch.float32))


def train(mesh: DeviceMesh, steps: int) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=8,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    report = ql.convert(model, ql.BlockScaling(), fuse="head", fp8_all_gather=True)
    parallelize(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # The ranks of one tensor-parallel group must see the same tokens.
    generator, losses = torch.Generator().manual_seed(mesh["dp"].get_local_rank()), []
    for _ in range(steps):
        tokens = (torch.randint(32, (2, 1), generator=generator) + torch.arange(LENGTH)).to(mesh.device_type)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(report)
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tp", type=int, default=1, choices=(1, 2, 4, 8), help="ranks that share each layer")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    if ranks % arguments.tp or arguments.steps < 1:
        parser.error(f"--tp must divide the {ranks} ranks, and --steps must be at least 1")
    if arguments.device == "cuda":
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            parser.error("each rank needs its own GPU; start fewer, or pass --device cpu")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    shape = ranks // arguments.tp, arguments.tp
    train(init_device_mesh(arguments.device, shape, mesh_dim_names=("dp", "tp")), arguments.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
