"""Runs the manual's Python blocks. Those of one page run in order, and share their names."""

import os
import warnings

import pytest
import torch

import quantlib as ql
from tests.docs.pages import PAGES, blocks
from tests.support.ranks import World
from tests.support.training import expect_gemms

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

# tests/frameworks runs these, with their frameworks installed.
OF_FRAMEWORKS = {f"docs/guide/{name}.md" for name in ("accelerate", "diffusers", "lightning", "serving", "torchtitan")}
ON_RANKS = "docs/guide/distributed.md"

# A step has three GEMMs for each product. A fused block has four products, or seven if its projections share no GEMM.
BLOCK, HEAD = 3 * 4, 2
# The FP8 GEMMs of each block of each page.
GEMMS = {
    "README.md": [BLOCK],
    "docs/CHANGELOG.md": [0],
    "docs/guide/checkpoints.md": [0, 7, 0],
    "docs/guide/diagnosis.md": [0, 0],  # The numerics report measures in high precision.
    "docs/guide/distributed.md": [3 * 7, BLOCK + HEAD, 3 * (4 + 2)],
    "docs/guide/fusion.md": [BLOCK + HEAD, BLOCK],
    "docs/guide/lora.md": [2 * 7, 7 + 4, 0, 2 * BLOCK],
    "docs/guide/losses.md": [BLOCK + HEAD, HEAD, 0, HEAD],
    "docs/guide/moe.md": [3 * (4 + 2), 3, 2],
    "docs/guide/recipes.md": [2 + 1, 2, 2 + 1, 1],
    "docs/guide/trainers.md": [2 * (BLOCK + HEAD)],
    "docs/guide/training.md": [2 * BLOCK, 2 * 2 * BLOCK, BLOCK],
    "docs/guide/triangle.md": [0, 0, 0, 0],  # Its reference emulates FP8 without `gemm`, so it has a test of its own.
    "docs/reference/formats.md": [0],
}


def model_and_tokens():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    return {"model": model, "tokens": torch.randint(256, (2, 16))}


def frozen_model_and_optimizer_state():
    model, tokens = model_and_tokens().values()
    ql.freeze(model)
    optimizer = torch.optim.AdamW(model.parameters())
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return {"torch": torch, "model": model, "saved": optimizer.state_dict()}


# What a page's reader is assumed to have.
GIVEN = {"README.md": model_and_tokens, "docs/CHANGELOG.md": frozen_model_and_optimizer_state}


def run(page):
    """The names that the page's blocks leave. None may warn."""
    names = {"__name__": "example"} | GIVEN.get(page, dict)()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="example|quantlib")
        for number, (code, gemms) in enumerate(zip(blocks(page), GEMMS[page], strict=True), 1):
            with expect_gemms(gemms):
                exec(compile(code, f"block {number} of {page}", "exec"), names)
    return names


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_block_has_a_count():
    found = {page: len(blocks(page)) for page in PAGES if blocks(page) and page not in OF_FRAMEWORKS}
    assert found == {page: len(counts) for page, counts in GEMMS.items()}


@pytest.mark.parametrize("page", [page for page in GEMMS if page != ON_RANKS])
def test_a_pages_blocks_run(page):
    run(page)


def on_a_rank(mesh):
    os.environ["WORLD_SIZE"] = str(mesh.size())  # As torchrun does.
    run(ON_RANKS)


@pytest.mark.long
def test_the_distributed_blocks_run_on_two_ranks():
    World("gloo", 2).run(on_a_rank)


def test_the_training_page_shows_the_report_that_it_prints(capsys):
    run(page := "docs/guide/training.md")
    assert [capsys.readouterr().out] == blocks(page, "text")


def test_the_triangle_page_ends_in_fp8():
    names = run("docs/guide/triangle.md")
    exact = names["layer"](names["z"], names["mask"])
    assert 0.01 < (names["update"] - exact).norm() / exact.norm() < 0.1
