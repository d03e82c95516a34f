"""The strategy gives what Lightning does on one device with the joined batches."""

import subprocess
import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardwise
from ranks import on_ranks
from shardwise.lightning import ShardwiseStrategy
from training import ANY_DEVICE, DEVICE, Block, Net, adamw, loss_of, seeded, sgd, tokens

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = torch.cat([tokens(step, 0, "cpu") for step in range(4)])


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def loss(self, batch):
        return loss_of(self.net, batch) * self.temperature

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        optimizer = adamw(self)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        size = self.trainer.world_size
        sampler = torch.utils.data.DistributedSampler(SAMPLES, size, self.global_rank, False)
        return DataLoader(SAMPLES, 4 // size, sampler=sampler)

    val_dataloader = train_dataloader


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model(sync_grad=False):
                self.manual_backward(self.loss(batch))
            with optimizer.toggle_model():
                self.manual_backward(self.loss(batch.flip(1)))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return sgd(self.net.blocks), torch.optim.RMSprop(
            [self.net.embed.weight, self.temperature], 0.001, eps=1e-3
        )


def trainer(strategy=None, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": "callbacks" in options,
    }
    devices = {"strategy": strategy, "devices": 2} if strategy else {"devices": 1}
    return pl.Trainer(**{"accelerator": "cpu", "max_epochs": 2, **quiet, **devices, **options})


def forking(stage, **options):
    return ShardwiseStrategy(stage, start_method="fork", units=Block, **options)


def fitted(strategy=None, make=Module, ckpt_path=None, **options):
    module = seeded(make)
    (fitter := trainer(strategy, **options)).fit(module, ckpt_path=ckpt_path)
    return module, fitter


def expect_fit(strategy, tolerance=1e-5, **options):
    (module, fitter), (plain, reference) = fitted(strategy, **options), fitted(**options)
    assert not torch.equal(plain.temperature, Module().temperature)
    assert_close(module.state_dict(), plain.state_dict(), rtol=tolerance, atol=tolerance)
    assert_close(
        fitter.callback_metrics, reference.callback_metrics, rtol=tolerance, atol=tolerance
    )


@ANY_DEVICE
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_fit_with_clipping_accumulation_and_a_scheduler(stage):
    def fit(strategy=None):
        torch.manual_seed(0)
        module = Module()
        options = {"gradient_clip_val": 0.05, "accumulate_grad_batches": 3}
        (fitter := trainer(strategy, accelerator=DEVICE, devices=1, **options)).fit(module)
        return module.state_dict(), {k: float(v) for k, v in fitter.callback_metrics.items()}

    class Counting(ShardwiseStrategy):
        def on_train_start(self):
            assert self.world_size == 2

    strategy = Counting(stage, start_method="fork", units=Block)
    # Lightning's own option would not let two ranks share a GPU.
    strategy.parallel_devices = [torch.device("cpu" if DEVICE == "cpu" else "cuda:0")] * 2
    expected = on_ranks(1, lambda rank: fit())
    assert expected[0]["temperature"] != 1
    assert_close(fit(strategy), expected, rtol=1e-5, atol=1e-5, check_device=False)


def test_it_clips_as_shard_does_too():
    module, _ = fitted(forking(2, max_grad_norm=0.05))
    plain, _ = fitted(gradient_clip_val=0.05)
    assert_close(module.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["shardwise_fork", "shardwise_zero3_fork", "shardwise_spawn"])
def test_chosen_by_name_it_still_clips(name):
    algorithm = "value" if "zero3" in name else "norm"
    expect_fit(name, gradient_clip_val=0.01, gradient_clip_algorithm=algorithm)


def test_every_preset_has_its_names():
    for preset in shardwise.presets():
        for end in ("", "_spawn"):
            assert isinstance(trainer(f"shardwise_{preset}{end}").strategy, ShardwiseStrategy)
    assert (trainer("shardwise").strategy.stage, trainer("shardwise_zero3").strategy.stage) == (
        2,
        3,
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_manual_optimization_with_two_optimizers(stage):
    expect_fit(forking(stage), 1e-4, make=Manual)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
def test_the_trainers_precision_holds(precision):
    class Checking(Module):
        def training_step(self, batch):
            assert self.net(batch).dtype == (torch.bfloat16 if "bf" in precision else torch.float16)
            return self.loss(batch)

        def configure_optimizers(self):
            return sgd(self)

    def options():
        if precision != "16-mixed":
            return {"precision": precision}
        return {"plugins": MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 1024))}

    module, _ = fitted(forking(3), Checking, gradient_clip_val=0.5, **options())
    plain, _ = fitted(None, Checking, gradient_clip_val=0.5, **options())
    assert (plain.temperature - 1).abs() > 0.3
    assert_close(module.state_dict(), plain.state_dict(), rtol=0.02, atol=0.02, check_dtype=False)


def test_accumulating_batches_are_not_reduced():
    class Counting(Module):
        def on_train_end(self):
            assert self.optimizers().engine.phase("reduce").count == self.global_step == 2

    assert fitted(forking(2), Counting, accumulate_grad_batches=4)[1].state.finished


@pytest.mark.parametrize("first, second", [(2, 3), (3, None), (None, 1)])
def test_checkpoints_resume_with_any_strategy(first, second, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="loss", save_last=True)
    module, _ = fitted(first and forking(first), max_epochs=1, callbacks=saver)
    assert saver.best_model_score > 0
    assert_close(
        Module.load_from_checkpoint(saver.best_model_path).state_dict(), module.state_dict()
    )
    module, _ = fitted(second and forking(second), ckpt_path=saver.last_model_path)
    assert_close(module.state_dict(), fitted()[0].state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("first, second", [(3, 2), (1, 3)])
def test_sharded_checkpoints_rotate_resume_and_validate(first, second, tmp_path):
    class Thrifty(ShardwiseStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            assert not checkpoint["state_dict"] and checkpoint["optimizer_states"] == [{}]
            super().save_checkpoint(checkpoint, filepath, storage_options)

    saver = ModelCheckpoint(tmp_path, every_n_train_steps=2)
    strategy = Thrifty(first, start_method="fork", units=Block, sharded_checkpoints=True)
    module, _ = fitted(strategy, max_epochs=1, callbacks=saver)
    (path,) = tmp_path.iterdir()
    assert shardwise.Checkpoint(path).ranks == 2
    loss = trainer(forking(second)).validate(Module(), ckpt_path=path, verbose=False)[0]["loss"]
    assert loss == pytest.approx(trainer().validate(module, verbose=False)[0]["loss"])
    module, _ = fitted(forking(second), ckpt_path=path)
    assert_close(module.state_dict(), fitted()[0].state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["shardwise_fork", "shardwise_zero3_fork"])
def test_the_names_work_under_pytorch_lightning(name):
    class Old(pytorch_lightning.LightningModule):
        loss, training_step = Module.loss, Module.training_step
        configure_optimizers, train_dataloader = (
            Module.configure_optimizers,
            Module.train_dataloader,
        )

        def __init__(self):
            super().__init__()
            self.net, self.temperature = Net(), nn.Parameter(torch.tensor(1.0))

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "gradient_clip_val": 0.05}
    fitter = pytorch_lightning.Trainer(strategy=name, **options, **quiet)
    assert isinstance(fitter.strategy, shardwise.pytorch_lightning.ShardwiseStrategy)
    fitter.fit(module := seeded(Old))
    expected = fitted(gradient_clip_val=0.05)[0].state_dict()
    assert_close(module.state_dict(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_validate_and_uneven_predict_after_fit(stage, tmp_path):
    class Writing(Module):
        def predict_step(self, batch):
            torch.save(self.net(batch), tmp_path / f"{batch[0].tolist()}.pt")

    module, fitter = fitted(forking(stage), Writing)
    expected = trainer().validate(module, verbose=False)[0]["loss"]
    assert fitter.validate(module, verbose=False)[0]["loss"] == pytest.approx(expected)
    fitter.predict(module, DataLoader(SAMPLES[:3]), return_predictions=False)
    for sample in SAMPLES[:3]:
        assert_close(torch.load(tmp_path / f"{sample.tolist()}.pt"), module.net(sample[None]))


def test_a_module_on_the_meta_device_is_initialized_or_resumed(tmp_path):
    def on_meta():
        with torch.device("meta"):
            module = Module()
        module.temperature = nn.Parameter(torch.tensor(1.0))
        return module

    saver = ModelCheckpoint(tmp_path)
    fitted(max_epochs=1, callbacks=saver)
    module, _ = fitted(forking(3), on_meta, saver.best_model_path)
    assert_close(module.state_dict(), fitted()[0].state_dict(), rtol=1e-5, atol=1e-5)


def test_a_thousand_metrics_reach_the_main_process():
    class Talkative(Module):
        def on_train_epoch_end(self):
            self.log_dict({f"metric {i}": float(i) for i in range(1000)})

    assert fitted(forking(2), Talkative, max_epochs=1)[1].callback_metrics["metric 999"] == 999


def test_one_ranks_exception_ends_the_fit():
    class Failing(Module):
        def training_step(self, batch):
            return [][0] if self.global_rank == self.global_step == 1 else self.loss(batch)

    with pytest.raises(IndexError):
        fitted(forking(3), Failing)


def test_lightning_starts_the_ranks_of_a_script(tmp_path):
    script = tmp_path / "fit.py"
    script.write_text(
        f"import sys; sys.path[:] = {sys.path}\nimport test_lightning as t\n"
        + """
module, fitter = t.fitted("shardwise")
fitter.save_checkpoint(sys.argv[1])
"""
    )
    subprocess.run([sys.executable, script, tmp_path / "end.ckpt"], check=True, timeout=200)
    saved = torch.load(tmp_path / "end.ckpt")
    plain, reference = fitted()
    assert_close(saved["state_dict"], plain.state_dict(), rtol=1e-5, atol=1e-5)
    expected = reference.optimizers[0].state_dict()["state"]
    assert_close(saved["optimizer_states"][0]["state"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_hook_may_edit_the_checkpoint_on_every_rank(stage, tmp_path):
    class Forgetful(Module):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["temperature"]

    fitted(forking(stage), Forgetful, max_epochs=1, callbacks=(saver := ModelCheckpoint(tmp_path)))
    assert torch.load(saver.best_model_path)[
        "state_dict"
    ].keys() == Module().state_dict().keys() - {"temperature"}


def test_a_module_can_be_fitted_after_a_failure():
    class Failing(Module):
        def on_train_start(self):
            assert self.trainer.max_epochs == 2

    @on_ranks(1)
    def _(rank):
        module = seeded(Failing)
        with pytest.raises(AssertionError):
            trainer("shardwise", devices=1, max_epochs=1).fit(module)
        trainer("shardwise", devices=1).fit(module)
        assert_close(module.state_dict(), fitted()[0].state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_callback_may_unfreeze_the_backbone(stage):
    class Tuned(Module):
        @property
        def backbone(self):
            return self.net.blocks

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, 0.9)

    def fit(strategy=None):
        options = {"callbacks": [BackboneFinetuning(1)], "enable_checkpointing": False}
        return fitted(strategy, Tuned, max_epochs=3, gradient_clip_val=0.5, **options)[0]

    tuned, plain = fit(forking(stage)), fit()
    assert not torch.equal(plain.backbone[0].up.weight, seeded(Tuned).backbone[0].up.weight)
    assert_close(tuned.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_mean_over_uneven_ranks_is_that_of_the_samples(stage):
    class Constant(Module):
        def validation_step(self, batch):
            assert self.loss(batch) > 0
            self.log("loss", 1.0, sync_dist=True, batch_size=len(batch))

    loader = DataLoader(SAMPLES, sampler=shardwise.torch.UnrepeatedDistributedSampler(range(5)))
    assert trainer(forking(stage)).validate(Constant(), loader, verbose=False) == [{"loss": 1}]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_averaged_weights_in_bf16_are_the_ones_that_are_saved(stage, tmp_path):
    class Halving(pl.Callback):
        """As WeightAveraging, it copies through `data`."""

        def on_train_epoch_end(self, trainer, module):
            module.temperature.data.copy_(torch.tensor(0.5))

    saver = ModelCheckpoint(tmp_path, save_on_train_epoch_end=True)
    module, _ = fitted(forking(stage), precision="bf16-true", callbacks=[Halving(), saver])
    assert (
        module.temperature == torch.load(saver.best_model_path)["state_dict"]["temperature"] == 0.5
    )


def test_lightnings_weight_averaging_at_stage_3_is_that_of_one_device(tmp_path):
    plain, _ = fitted(callbacks=[WeightAveraging()], default_root_dir=tmp_path)
    sharded, _ = fitted(forking(3), callbacks=[WeightAveraging()], default_root_dir=tmp_path)
    assert not torch.equal(plain.temperature, fitted()[0].temperature)
    assert_close(sharded.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
