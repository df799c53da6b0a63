"""Accelerate's FSDP2 and DeepSpeed's ZeRO give what one process does, or refuse with the fix."""

import filecmp
import functools
import os
import re
import shlex
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import quantlib as ql
from quantlib.launch import launches
from tests.frameworks import pages, sharding
from tests.frameworks.sharding import under_fsdp2, under_zero
from tests.support.parallel import assert_matches
from tests.support.ranks import World

alone = functools.cache(sharding.alone)


def converted_inside_zero_init(mesh):
    """The report, and whether a model that is built afterwards is still whole."""
    deepspeed = sharding.import_deepspeed()
    sharding.seeded("llama")  # A class that is first imported inside the block loses its decorators' work after it.
    with deepspeed.zero.Init(config_dict_or_path=sharding.zero_config(3), dtype=torch.float32):
        report = sharding.convert(sharding.seeded("llama"))
    return report, all(part.numel() > 0 for part in sharding.seeded("llama").parameters())


def exported_under_zero_3(mesh):
    """On rank 0, whether the partitioned model's export has the bytes of the whole one's."""
    deepspeed, whole, model = sharding.import_deepspeed(), sharding.seeded("llama"), sharding.seeded("llama")
    deepspeed.initialize(model=model, optimizer=sharding.sgd(model), config=sharding.zero_config(3))
    with deepspeed.zero.GatheredParameters(list(model.parameters())), tempfile.TemporaryDirectory() as folder:
        if mesh.get_rank() > 0:
            return None
        for name, each in (("whole", whole), ("gathered", model)):
            ql.save_fp8(each, Path(folder, name))
        return filecmp.cmp(*(Path(folder, name, "model.safetensors") for name in ("whole", "gathered")), shallow=False)


def example(mesh, line, stage):
    """The page's script, with the variables that `accelerate launch` makes of one of the page's commands."""
    from accelerate.commands import launch
    from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

    sharding.import_deepspeed()
    command = pages.examples("accelerate", "sh")[0].splitlines()[line].replace("stage 2", f"stage {stage}")
    options = ["--num_processes", "2", "--main_process_port", "0", *shlex.split(command)[2:]]
    with mock.patch.object(launch, "deepspeed_launcher" if stage else "multi_gpu_launcher") as launcher:
        launch.launch_command(launch.launch_command_parser().parse_args(options))
    (arguments,) = launcher.call_args.args
    variables = prepare_deepspeed_cmd_env(arguments)[1] if stage else prepare_multi_gpu_env(arguments)
    variables = {name: value for name, value in variables.items() if name not in os.environ}
    with sharding.accelerate_on_cpus(**variables):
        before, names = launches.total(), pages.run(pages.examples("accelerate")[0])
        model = names["model"]
        sharded = model.zero_optimization_stage() if stage else hasattr(model, "unshard")
        return names["loss"].item(), launches.total() - before, sharded


MODELS = [name for name in sharding.MODELS if name not in ("triangle", "frozen")]
MATCHING = [
    *((under_zero, name, stage, "plain") for name in sharding.MODELS for stage in (1, 2)),
    *((under_zero, name, 3, way) for name in MODELS for way in ("plain", "zero.Init")),
    *((under_zero, name, 3, "leaves") for name in ("llama", "mixtral", "own layers", "triangle")),
    *((under_zero, "llama", stage, way) for stage in (2, 3) for way in ("converted later", "quantize_once")),
    *((under_fsdp2, name, "plain") for name in ("llama", "mixtral", "lora", "frozen")),
    *((under_fsdp2, name, way) for name in ("llama", "mixtral") for way in ("checkpointing", "fp8_all_gather")),
]
REFUSED = {
    (under_zero, "frozen", 3, "plain"): r"UnsupportedError: DeepSpeed's ZeRO-3 cannot .* Use ZeRO-2 or FSDP2",
    (under_zero, "triangle", 3, "plain"): r"UnsupportedError: .* has ZeRO-3's hooks .*set_z3_leaf_modules",
}
EXAMPLES = [(example, 0, 0), (example, 1, 1), (example, 1, 2), (example, 1, 3)]


def named(job):
    return "-".join(map(str, job[1:])) + (" fsdp2" if job[0] is under_fsdp2 else "")


@pytest.fixture(scope="module")
def outcomes():
    # Only the first conversion in a process checks a block, by running it.
    jobs = [(converted_inside_zero_init,), *MATCHING, *EXAMPLES, (exported_under_zero_3,), *REFUSED]
    return World("gloo", 2).run(sharding.run_each, jobs)


@pytest.fixture
def results(outcomes):
    def of(*job):
        found = [rank[job] for rank in outcomes]
        for result in found:
            if isinstance(result, str):
                pytest.fail(result, pytrace=False)
        return found

    return of


@pytest.mark.parametrize("job", MATCHING, ids=named)
def test_two_ranks_have_the_losses_gradients_and_updates_of_one_process(results, job):
    ranks, expected = results(*job), alone(job[1])
    assert torch.tensor([rank.losses for rank in ranks]).mean(0).tolist() == pytest.approx(expected.losses, rel=1e-4)
    assert_matches([rank.values for rank in ranks], expected.values, 1e-3)
    gemms = sum(rank.gemms for rank in ranks)
    if job[-1] in ("checkpointing", "fp8_all_gather") or (job[2] == 3 and job[-1] != "leaves"):  # They launch more.
        assert gemms >= expected.gemms > 0
    else:
        assert gemms == expected.gemms
        assert gemms > 0 or job[1] == "triangle"  # On a CPU it takes no FP8.


@pytest.mark.parametrize("name", MODELS)
def test_a_partitioned_model_converts_as_a_whole_one_does(results, name):
    assert results(under_zero, name, 3, "zero.Init")[0].report == alone(name).report


def test_converting_inside_zero_init_leaves_later_models_whole(results):
    assert results(converted_inside_zero_init) == [(alone("llama").report, True)] * 2


def test_a_gathered_model_exports_as_a_whole_one_does(results):
    assert results(exported_under_zero_3) == [True, None]


def test_zero_3_unfuses_a_block_with_a_warning_whose_fix_works(results):
    (warning,) = [text for text in results(under_zero, "llama", 3, "plain")[0].warnings if "module by module" in text]
    assert "set_z3_leaf_modules" in warning
    plain, leaves = (results(under_zero, "llama", 3, way)[0].gemms for way in ("plain", "leaves"))
    assert plain > leaves == alone("llama").gemms / 2


@pytest.mark.parametrize("job", REFUSED, ids=named)
def test_what_zero_3_cannot_run_is_refused_with_the_fix(outcomes, job):
    for rank in outcomes:
        assert re.search(REFUSED[job], rank[job])


@pytest.mark.parametrize("job", EXAMPLES, ids=["fsdp2", "zero-1", "zero-2", "zero-3"])
def test_the_page_trains_in_fp8_under_each_of_its_commands(results, job):
    for loss, gemms, sharded in results(*job):
        assert loss < 0.6 * 5.5  # It starts at ln 256.
        assert (gemms, sharded) == (8 * 3 * (7 if job[2] == 3 else 4), job[2] or True)  # steps, GEMMs, layers
