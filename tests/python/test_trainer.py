"""Trainer, TRL, Accelerate and Fabric log what they do on DDP, and save what they did there."""

import functools
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
import trainers as t
from ranks import on_ranks
from tiny_models import save_llama, size_of
from trainers import expect_as_on_ddp
from training import ANY_DEVICE, Block, Net, adamw, loss_of, seeded, tokens

pytestmark = pytest.mark.filterwarnings("ignore")
STAGES = pytest.mark.parametrize("stage", [2, 3])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def on_ddp(base, tmp_path_factory):
    """Gives a program's log, and its folder."""

    @functools.cache
    def run(name):
        out = tmp_path_factory.mktemp(name)
        log = on_ranks(2, lambda rank: t.run(name, base, out, None))
        assert len(log) >= 4 and log[0]["grad_norm"] != log[3]["grad_norm"]
        return log, out

    return run


def expect_log(log, expected, tolerance=1e-5):
    assert_close(log, expected[-len(log) :], rtol=tolerance, atol=tolerance)
    assert len(log) >= 3


@ANY_DEVICE
@STAGES
@pytest.mark.parametrize("name", t.PROGRAMS)
def test_the_log_is_ddps_straight_and_resumed(name, stage, base, on_ddp, tmp_path):
    expected, ddp_folder = on_ddp(name)
    log = on_ranks(2, lambda rank: t.run(name, base, tmp_path, stage))
    assert len(log) == len(expected)
    expect_log(log, expected)
    for folder, new_stage in (tmp_path, 5 - stage), (ddp_folder, stage):
        resumed = functools.partial(t.run, name, base, tmp_path / "resumed", new_stage)
        expect_log(on_ranks(2, lambda rank: resumed(folder / "checkpoint-2")), expected)  # noqa: B023


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate launch", "shardwise run"])
def test_under_each_launcher(launcher, base, on_ddp, tmp_path):
    port = free_port()
    python = [sys.executable, "-m"]
    command = {
        "torchrun": [
            *python,
            "torch.distributed.run",
            "--nproc-per-node=2",
            f"--master-port={port}",
        ],
        # That option only makes it start several processes.
        "accelerate launch": [
            *python,
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes=2",
            f"--main_process_port={port}",
        ],
        "shardwise run": [*python, "shardwise", "run", "-n", "2", "--", sys.executable],
    }[launcher]
    stage = "2" if launcher == "torchrun" else "3"
    subprocess.run([*command, t.__file__, base, tmp_path, stage], check=True, timeout=300)
    logs = json.loads((tmp_path / "logs.json").read_text())
    for name in t.PROGRAMS:
        for log in logs[name]:
            expect_log(log, on_ddp(name)[0])


@pytest.mark.parametrize("page", ["accelerate", "transformers"])
def test_the_manuals_programs_train(page, base, tmp_path, monkeypatch):
    path = Path(__file__).parents[2] / "docs" / f"{page}.md"
    monkeypatch.chdir(tmp_path)

    def run(block, rank):
        model = t.llama(base) if page == "transformers" else seeded(Block)
        names = {
            **{name: getattr(hf, name) for name in ("Trainer", "AutoModelForCausalLM")},
            **{name: getattr(t.peft, name) for name in ("get_peft_model", "LoraConfig")},
            **{"torch": torch, "name": base, "model": model, "optimizer": adamw(model)},
            "training_arguments": t.arguments(hf.TrainingArguments, tmp_path),
            "dataset": t.ROWS,
            "loader": torch.utils.data.DataLoader([(torch.ones(12), torch.zeros(12))] * 4),
            "loss_fn": nn.functional.mse_loss,
        }
        exec(block, names)
        return names["model"]._shardwise.engine_states[0].engine.report().norm

    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", path.read_text())
    assert blocks and all(on_ranks(2, functools.partial(run, block)) > 0 for block in blocks)


# Trainer.


@pytest.mark.parametrize("name", ["plain", "lora"])
def test_a_trainer_resumes_on_other_ranks(name, base, on_ddp, tmp_path):
    on_ranks(2, lambda rank: t.run(name, base, tmp_path, 3))
    resume = functools.partial(
        t.train, t.TRAINERS[name], base, tmp_path, 3, tmp_path / "checkpoint-2"
    )
    expect_log(on_ranks(3, lambda rank: resume(per_device_train_batch_size=2)), on_ddp(name)[0])


@STAGES
@pytest.mark.parametrize(
    "changes",
    [
        {"activation_checkpointing": True},
        {"max_grad_norm": 0},
        {"optim": "adafactor", "lr_scheduler_type": "cosine"},
        {"neftune_noise_alpha": 1, "label_smoothing_factor": 0.1},
        {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": False}}},
        {"save_on_each_node": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_training_arguments_mean_what_they_did(stage, changes, base, tmp_path):
    def program(stage, out):
        log = t.train(t.plain_trainer, base, out, stage, **changes)
        torch.distributed.barrier()
        return log, t.train(
            t.plain_trainer, base, out / "resumed", stage, out / "checkpoint-2", **changes
        )

    expect_as_on_ddp(stage, program, tmp_path)


@ANY_DEVICE
@STAGES
def test_bf16_is_autocast_as_on_ddp(stage, base, on_ddp, tmp_path):
    def program(stage, out):
        trainer = t.sharded(t.plain_trainer(base, out, bf16=True), stage)
        trainer.train()
        return t.log_of(trainer)

    log = expect_as_on_ddp(stage, program, tmp_path, 2e-3)
    assert log[0]["loss"] != pytest.approx(on_ddp("plain")[0][0]["loss"], abs=1e-5)


@STAGES
def test_accumulation_keeps_no_whole_gradients(stage, base, tmp_path):
    @on_ranks(2)
    def _(rank):
        trainer = t.sharded(t.plain_trainer(base, tmp_path), stage)
        trainer.model.register_forward_pre_hook(
            lambda model, _: None if model._shardwise.backward.syncs else pytest.fail("no_sync")
        )
        trainer.train()
        assert isinstance(trainer.optimizer.optimizer, swt.ShardedOptimizer)


@STAGES
@pytest.mark.parametrize("name", ["plain", "lora"])
def test_the_best_model_is_kept_loaded_and_saved(name, stage, base, tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 2}
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}

    def program(stage, out):
        trainer = t.sharded(t.TRAINERS[name](base, out, **best, **steps), stage)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
        assert (
            loss == pytest.approx(trainer.state.best_metric) and trainer.state.best_global_step < 4
        )
        trainer.save_model(out / "final")
        torch.distributed.barrier()
        kept = sorted(int(each.name[11:]) for each in out.glob("checkpoint-*"))
        return t.log_of(trainer), kept, load_file(next(out.glob("final/*model.safetensors")))

    assert len(expect_as_on_ddp(stage, program, tmp_path)[1]) == 2


@STAGES
def test_evaluation_generates_before_and_after_training(stage, base, tmp_path):
    def program(stage, out):
        settings = t.arguments(hf.Seq2SeqTrainingArguments, out, predict_with_generate=True)
        trainer, other = (
            t.sharded(hf.Seq2SeqTrainer(t.llama(base), settings, train_dataset=t.ROWS), stage)
            for _ in range(2)
        )
        # Accelerate does not wrap a model in DDP once it has been evaluated.
        before = (trainer if stage else other).predict(t.ROWS[:16], max_new_tokens=6).predictions
        trainer.train()
        after = trainer.predict(t.ROWS[:16], max_new_tokens=6).predictions
        assert len(after) == 16 and (before != after).any()
        return before, after, t.log_of(trainer)

    expect_as_on_ddp(stage, program, tmp_path)


@STAGES
def test_a_full_evaluation_in_bf16_leaves_the_weights_alone(stage, base, tmp_path):
    def program(stage, out):
        trainer = t.sharded(t.plain_trainer(base, out, bf16_full_eval=True), stage)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    expect_as_on_ddp(stage, program, tmp_path, 5e-3)


@STAGES
def test_a_subclass_keeps_its_name_and_its_overrides(stage, base, tmp_path):
    class Own(hf.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.5, 0.9)
            return self.optimizer

        def _save_optimizer_and_scheduler(self, output_dir):
            self.saves += 1
            super()._save_optimizer_and_scheduler(output_dir)

        saves = 0

    def program(stage, out):
        t.sharded(first := t.plain_trainer(base, out, kind=Own), stage).train()
        assert first.saves == 2 and isinstance(first, Own) and type(first).__name__ == "Own"
        torch.distributed.barrier()
        make = functools.partial(t.plain_trainer, kind=Own)
        return t.train(make, base, out / "resumed", stage, out / "checkpoint-2")

    expect_as_on_ddp(stage, program, tmp_path)


@STAGES
def test_model_init_and_a_second_training_work(stage, base, tmp_path):
    def program(stage, out):
        settings = t.arguments(hf.TrainingArguments, out)
        anew = hf.Trainer(None, settings, train_dataset=t.ROWS, model_init=lambda: t.llama(base))
        trainers = [t.sharded(anew, stage), t.sharded(t.plain_trainer(base, out), stage)]
        return [each.train().training_loss for each in trainers for _ in range(2)]

    expect_as_on_ddp(stage, program, tmp_path)


@STAGES
def test_each_trial_of_a_search_is_sharded(stage, base, tmp_path):
    class Checking(hf.TrainerCallback):
        def on_train_end(self, *args, model, **kwargs):
            stages.append(model._shardwise.engine_states[0].engine.stage)

    def program(stage, out):
        trainer = t.sharded(t.searching_trainer(base, out), stage)
        if stage is not None:
            trainer.add_callback(Checking())
        losses = t.search(trainer)
        assert stages == ([] if stage is None else [stage] * 3)
        return losses

    stages = []
    expect_as_on_ddp(stage, program, tmp_path)


@STAGES
def test_the_reference_model_is_sharded_and_can_follow_the_model(stage, base, tmp_path):
    def program(stage, out):
        trainer = t.dpo_trainer(base, out, sync_ref_model=True, ref_model_sync_steps=1)
        t.sharded(trainer, stage).train()
        if stage:
            state = trainer.ref_model._shardwise.engine_states[0]
            assert state.engine.stage == 3 and not state.wholes and not state.trained
        return t.log_of(trainer)

    expect_as_on_ddp(stage, program, tmp_path)


@ANY_DEVICE
@pytest.mark.parametrize("name", t.TRAINERS)
def test_a_trainer_reads_no_pretrained_weight_whole(name, base, on_ddp, tmp_path, monkeypatch):
    expected, _ = on_ddp(name)
    monkeypatch.setattr(
        t,
        "llama",
        functools.partial(shardwise.transformers.from_pretrained, hf.AutoModelForCausalLM),
    )
    monkeypatch.delattr("shardwise.torch._huggingface.deferred._read_whole")
    expect_log(on_ranks(2, lambda rank: t.run(name, base, tmp_path, 3)), expected)
    resumed = functools.partial(t.run, name, base, tmp_path, 3, tmp_path / "checkpoint-2")
    expect_log(on_ranks(2, lambda rank: resumed()), expected)


@pytest.mark.parametrize("name", ["plain", "sft"])
def test_a_trainer_starts_from_the_meta_device(name, base, on_ddp, tmp_path):
    def loaded(rank):
        config = hf.AutoConfig.from_pretrained(base)
        model = shardwise.transformers.from_config(hf.AutoModelForCausalLM, config)
        trainer = t.sharded(t.TRAINERS[name](base, tmp_path, model), 3)
        swt.load(base, model)
        trainer.train()
        return t.log_of(trainer)

    expect_log(on_ranks(2, loaded), on_ddp(name)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lora_checkpoint_is_small_and_notices_another_base(dtype, tmp_path):
    for seed in (0, 1):
        save_llama(tmp_path / f"{seed}", seed, hidden_size=256, intermediate_size=512)

    def trainer_on(name):
        config = t.peft.LoraConfig(r=64, target_modules="all-linear")
        model = t.peft.get_peft_model(t.llama(tmp_path / name), config).to(dtype)
        return t.sharded(t.plain_trainer(None, tmp_path, model, max_steps=2), 3)

    @on_ranks(2)
    def _(rank):
        trainer_on("0").train()
        torch.distributed.barrier()
        with pytest.raises(shardwise.ArgumentError, match="other frozen weights"):
            trainer_on("1").train(True)
        trainer_on("0").train(True)

    adapters = load_file(tmp_path / "checkpoint-2" / "adapter_model.safetensors").values()
    # Each has its weights, two moments and, if it has 16 bits, a master.
    each_takes = 12 if dtype == torch.float32 else 14
    assert size_of(tmp_path / "checkpoint-2") < 1.1 * each_takes * sum(a.numel() for a in adapters)


def test_what_conflicts_is_refused_by_name(base, tmp_path, monkeypatch):
    @on_ranks(2)
    def _(rank):
        shard = shardwise.transformers.shard
        for name, value in ("fsdp", True), ("deepspeed", "config.json"):
            setattr((trainer := t.plain_trainer(base, tmp_path)).args, name, value)
            with pytest.raises(shardwise.ArgumentError, match=f"argument {name} conflicts"):
                shard(trainer)
        with pytest.raises(shardwise.ArgumentError, match="fsdp_plugin conflicts"):
            shardwise.accelerate.Accelerator(fsdp_plugin=object())
        with pytest.raises(shardwise.ArgumentError, match="instance of Trainer"):
            shard(hf.Trainer)
        with pytest.raises(TypeError, match="no option 'stages'"):
            shard(trainer := t.plain_trainer(base, tmp_path), stages=3)
        with pytest.raises(shardwise.OrderError, match="sharded already"):
            shard(shard(trainer))
        monkeypatch.delattr(hf.Trainer, "_load_best_model")
        with pytest.raises(shardwise.UnavailableError, match="lacks Trainer._load_best_model"):
            shard(t.plain_trainer(base, tmp_path))


def test_ranks_that_each_take_themselves_for_the_only_one_are_an_error(base, tmp_path):
    with pytest.raises(shardwise.ArgumentError, match="use_cpu=True"):
        on_ranks(2, lambda rank: t.sharded(t.plain_trainer(base, tmp_path, use_cpu=False), 2))


# Fabric.


@STAGES
def test_fabric_saves_shards_if_asked_under_either_package(stage, base, on_ddp, tmp_path):
    import lightning_fabric

    import shardwise.pytorch_lightning

    def loop(package, module, resume):
        strategy = module.FabricStrategy(stage, units=Block, sharded_checkpoints=True)
        return t.fabric_loop(base, tmp_path, stage, resume, package=package, strategy=strategy)

    folder = tmp_path / "checkpoint-2"
    log = on_ranks(2, lambda rank: loop(lightning_fabric, shardwise.pytorch_lightning, None))
    expect_log(log, on_ddp("fabric")[0])
    assert shardwise.Checkpoint(folder).ranks == 2
    expect_log(on_ranks(2, lambda rank: loop(t.lightning, shardwise.lightning, folder)), log)
    by_name = functools.partial(
        t.fabric_loop, base, tmp_path, stage, folder, package=lightning_fabric
    )
    expect_log(on_ranks(2, lambda rank: by_name()), log)


@STAGES
def test_fabric_sets_up_an_empty_module_and_then_its_optimizer(stage, tmp_path):
    torch.save(seeded(Net).state_dict(), tmp_path / "weights.pt")

    def program(stage, out):
        fabric = t.fabric_for(stage, precision="bf16-mixed")
        with fabric.init_module(empty_init=True):
            model = Net()
        assert model.head.weight.is_meta == (stage == 3)
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))
        fabric.load_raw(tmp_path / "weights.pt", model)
        fabric.backward(loss_of(model, tokens(0, fabric.global_rank)))
        fabric.clip_gradients(model, optimizer, clip_val=0.01)
        optimizer.step()
        return model.state_dict()

    expect_as_on_ddp(stage, program, tmp_path)
