"""The precision plugin, under both of Lightning's names, against a plain loop."""

import copy
import importlib
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import quantlib as ql
from quantlib.launch import launches
from quantlib.lightning import FP8Precision
from tests.frameworks import pages, sharding
from tests.support.hugging_face import TOKENS
from tests.support.parallel import assert_matches, full, traffic
from tests.support.process import python
from tests.support.ranks import World
from tests.support.training import expect_gemms, notes, stock_mlp

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
X = torch.randn(3, 8, 160, generator=torch.Generator().manual_seed(0))
CLIP = 0.01
each_package = pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=["L", "pl"])
each_precision = pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "32-true"])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Steps:
    """Its layers do not exist before `configure_model`."""

    net = property(lambda self: self._modules.get("layers"))

    def configure_model(self):
        if self.net is None:
            self.layers = seeded()

    def training_step(self, x):
        return self.net(x).float().square().mean()

    validation_step = test_step = training_step

    def predict_step(self, x):
        return self.net(x)

    def configure_optimizers(self):
        return sgd(self)


def module_class(package):
    return type("Model", (Steps, package.LightningModule), {})


def seeded():
    """The same weights whatever the default dtype."""
    net, generator = stock_mlp(), torch.Generator().manual_seed(0)
    for part in net.parameters():
        part.data.copy_(0.1 * torch.randn(part.shape, generator=generator, dtype=torch.float32))
    return net


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=10.0, momentum=0.9)


def batches():
    return DataLoader(X, batch_size=None)


def plain_loop(precision, epochs=1, inputs=X):
    dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32
    ql.convert(net := seeded().to(dtype), ql.BlockScaling())
    optimizer = sgd(net)
    for x in [*inputs] * epochs:
        with torch.autocast("cpu", enabled=precision == "bf16-mixed"):
            loss = net(x.to(dtype)).float().square().mean()
        loss.backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
    return net


def assert_same_weights(net, expected):
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_page_trains_in_fp8():
    first, second = pages.examples("lightning")
    with expect_gemms(20 * 5):
        names = pages.run(first)
    x = names["data"].dataset
    assert names["model"].training_step(x) < 0.5 * names["Autoencoder"]().training_step(x)
    with expect_gemms(2 * 5):
        pages.run(second, names)


@each_package
@each_precision
def test_a_trainer_clips_and_steps_as_a_plain_loop_does(package, precision):
    model, plugin = module_class(package)(), FP8Precision(precision=precision)
    with expect_gemms(3 * 5):
        package.Trainer(plugins=plugin, max_epochs=1, gradient_clip_val=CLIP, **QUIET).fit(model, batches())
    assert_same_weights(model.net, plain_loop(precision))


@pytest.mark.parametrize("name", ["lightning.fabric", "lightning_fabric"])
@each_precision
def test_fabric_trains_the_parameters_of_an_earlier_optimizer(name, precision):
    fabric = importlib.import_module(name).Fabric(
        accelerator="cpu", plugins=FP8Precision(precision=precision, device="cpu")
    )
    model, optimizer = fabric.setup(net := seeded(), sgd(net))
    with expect_gemms(3 * 5):
        for x in X:
            fabric.backward(model(x).square().mean())
            fabric.clip_gradients(model, optimizer, max_norm=CLIP)
            optimizer.step()
            optimizer.zero_grad()
    inputs = X if precision == "32-true" else X.bfloat16().float()  # Fabric casts them in mixed precision too.
    assert_same_weights(net, plain_loop(precision, inputs=inputs))


@each_package
def test_checkpoints_resume_and_load_into_the_stock_model(package):
    kind = module_class(package)

    def fit(epochs, checkpoint=None):
        trainer = package.Trainer(plugins=FP8Precision(), max_epochs=epochs, gradient_clip_val=CLIP, **QUIET)
        trainer.fit(kind(), batches(), ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")

    fit(1)
    fit(2, "last.ckpt")
    loaded = kind.load_from_checkpoint("last.ckpt")
    assert type(loaded.net[0]) is nn.Linear
    assert_same_weights(loaded.net, plain_loop("bf16-mixed", epochs=2))


@each_package
def test_evaluation_runs_in_fp8_and_the_report_prints_once(package, capsys):
    model, trainer = module_class(package)(), package.Trainer(plugins=FP8Precision(precision="32-true"), **QUIET)
    for run in (trainer.validate, trainer.test, trainer.predict):
        with expect_gemms(3 * 2):
            predictions = run(model, batches())
    ql.convert(net := seeded(), ql.BlockScaling())
    assert torch.equal(predictions[0], net(X[0]))
    assert capsys.readouterr().out.count("Converted 2 of 2 layers, which now run in FP8") == 1


def test_the_recipe_and_options_reach_convert_and_survive_pickling():
    plugin = pickle.loads(pickle.dumps(FP8Precision(ql.RowScaling(), skip="2")))
    lightning.Fabric(accelerator="cpu", plugins=plugin).setup(net := seeded())
    assert (net[0].recipe, type(net[2])) == (ql.RowScaling(), nn.Linear)
    assert [layer.converted for layer in plugin.report.layers] == [True, False]


def test_skip_keeps_a_layer_of_ours_out_of_fp8():
    net, plugin = nn.Sequential(nn.Linear(8, 8, False), ql.Linear(8, 8, False)), FP8Precision(skip="1", device="cpu")
    with expect_gemms(1):
        lightning.Fabric(accelerator="cpu", plugins=plugin).setup(net)(torch.ones(2, 8))
    assert (notes(plugin.report), plugin.report.fp8_share) == ({"1": "matched `skip`"}, 0.5)


def test_frozen_layers_keep_their_recipe():
    ql.freeze(net := seeded(), ql.MXScaling())
    lightning.Fabric(accelerator="cpu", plugins=FP8Precision()).setup(net)
    assert net[0].recipe == ql.MXScaling()


def test_a_model_with_nothing_to_convert_warns():
    with pytest.warns(UserWarning, match="leaves this model out of FP8.*Conv2d has no nn.Linear"):
        lightning.Fabric(accelerator="cpu", plugins=FP8Precision()).setup(nn.Conv2d(1, 1, 1))


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match=r"precision is '16-mixed'\. Use"):
        FP8Precision(precision="16-mixed")
    with pytest.raises(TypeError, match=r"no option 'skips'\. It takes skip, fuse"):
        FP8Precision(skips="2")
    with pytest.raises(TypeError, match="FP8Precision: recipe"):
        FP8Precision("bf16-true")


@each_package
def test_a_trainers_deepspeed_strategy_is_refused(package):
    """The strategy itself starts only on GPUs."""
    model = module_class(package)()
    model._trainer = SimpleNamespace(strategy=mock.Mock(spec=package.strategies.DeepSpeedStrategy))
    with pytest.raises(ql.UnsupportedError, match=r"DeepSpeed's own precision plugin.*quantlib\.convert"):
        FP8Precision().connect(model, [], [])


def test_fabrics_deepspeed_engine_is_refused():
    engine = object.__new__(sharding.import_deepspeed().DeepSpeedEngine)
    with pytest.raises(ql.UnsupportedError, match="DeepSpeed's own precision plugin"):
        FP8Precision().pre_backward(torch.ones(()), engine)


def test_it_needs_only_one_package_and_quantlib_imports_none():
    script = """
import sys, quantlib
assert not {"lightning", "pytorch_lightning", "torchtitan", "deepspeed", "accelerate", "diffusers"} & set(sys.modules)
sys.modules.update(lightning=None, pytorch_lightning=None, lightning_fabric=None)
try:
    import quantlib.lightning
except ModuleNotFoundError as error:
    print(error)
del sys.modules["pytorch_lightning"], sys.modules["lightning_fabric"]
import pytorch_lightning, quantlib.lightning
pytorch_lightning.Trainer(plugins=quantlib.lightning.FP8Precision(), logger=False)
"""
    assert "pip install lightning" in python("-c", script)


class LanguageModel(lightning.LightningModule):
    def __init__(self, name, shard):
        super().__init__()
        self.model, self.shard, self.gathered = sharding.seeded(name), shard, set()

    def configure_model(self):
        layers = [part for part in self.modules() if type(part).__name__.endswith("DecoderLayer")]
        for module in (*layers, self.model) if self.shard and not hasattr(self.model, "unshard") else ():
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, row):
        output = self.model(row, labels=row)
        assert output.logits is None
        return output.loss

    def validation_step(self, row):
        with traffic() as sent:
            self.model(row)
        self.gathered.add(sent.total())

    def configure_optimizers(self):
        return sharding.sgd(self)


def on_two_ranks(mesh, name, way):
    os.environ["TORCHELASTIC_RUN_ID"] = "test"  # Or Lightning would start the other rank.
    rows, gemms = [TOKENS.chunk(2)[mesh.get_rank()]] * sharding.STEPS, launches.total()
    plugin = FP8Precision(sharding.RECIPE, precision="32-true", fuse="all", fp8_all_gather=way == "fp8_all_gather")
    module = LanguageModel(name, shard=way in ("fsdp2", "fp8_all_gather"))
    before = copy.deepcopy(sharding.trained(module.model))
    if way == "fabric":
        (fabric := lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=plugin)).launch()
        model, optimizer = fabric.setup(module.model, sharding.sgd(module))
        for row in rows:
            fabric.backward(model(row, labels=row).loss)
            optimizer.step()
            optimizer.zero_grad()
    else:
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1) if module.shard else "ddp"
        options = {"strategy": strategy, "devices": 2, "max_epochs": 1, "enable_checkpointing": False}
        (trainer := lightning.Trainer(plugins=plugin, **options, **QUIET)).fit(module, iter(rows))
    gemms = launches.total() - gemms
    updates = {f"update {key}": full(part) - full(before[key]) for key, part in sharding.trained(module.model).items()}
    if module.shard:
        trainer.validate(module, iter(rows[:1]), verbose=False)  # It converts the model again.
    return updates, gemms, module.gathered


def test_ddp_and_fsdp2_give_the_updates_of_one_process_and_fuse_as_much():
    jobs = [(on_two_ranks, "llama", way) for way in ("ddp", "fabric", "fsdp2", "fp8_all_gather")]
    for rank in World("gloo", 2).run(sharding.run_each, [*jobs, (on_two_ranks, "frozen", "fsdp2")]):
        for (_, name, way), result in rank.items():
            assert not isinstance(result, str), result
            expected = sharding.alone(name)
            assert_matches([result[0]], {key: value for key, value in expected.values.items() if "update" in key}, 1e-3)
            assert result[1] == expected.gemms / 2 or way == "fp8_all_gather"  # That cannot join gate and up.
        wide, narrow = (min(rank[job][2]) for job in jobs[2:])
        assert narrow < 0.8 * wide
