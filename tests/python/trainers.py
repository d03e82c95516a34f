"""Programs for Trainer, TRL, Accelerate and Fabric, each of which runs on DDP if `stage` is None.

As a script it runs all of them under a launcher, straight and resumed, and saves their logs.
"""

import copy
import json
import sys
from pathlib import Path

import accelerate
import datasets
import lightning
import optuna
import peft
import torch
import transformers as hf
import trl
from torch.testing import assert_close

import shardwise.accelerate
import shardwise.lightning
import shardwise.transformers
from ranks import on_ranks
from tiny_models import sentences, token_rows
from training import DEVICE, Block, Net, adamw, loss_of

datasets.disable_progress_bars()
ROWS = [{"input_ids": row, "labels": row.masked_fill(row < 12, -100)} for row in token_rows(48)]
UNITS = {"min_num_params": 500}


def arguments(kind, out, **changes):
    settings = {
        "output_dir": str(out),
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
        "max_steps": 4,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.3,
        "logging_steps": 1,
        "save_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(**{**settings, **copy.deepcopy(changes)})


def llama(base):
    return hf.AutoModelForCausalLM.from_pretrained(base)


def plain_trainer(base, out, model=None, kind=hf.Trainer, **changes):
    settings = arguments(hf.TrainingArguments, out, **changes)
    return kind(model or llama(base), settings, train_dataset=ROWS, eval_dataset=ROWS[:7])


def searching_trainer(base, out):
    settings = arguments(hf.TrainingArguments, out, save_strategy="no")
    return hf.Trainer(
        None, settings, train_dataset=ROWS, eval_dataset=ROWS[:7], model_init=lambda: llama(base)
    )


def search(trainer):
    """Returns the evaluation loss of each of three trials."""

    def space(trial):
        return {"learning_rate": trial.suggest_float("learning_rate", 0.001, 0.01)}

    def objective(metrics):
        losses.append(metrics["eval_loss"])
        return losses[-1]

    losses, sampler = [], optuna.samplers.RandomSampler(0)
    trainer.hyperparameter_search(space, objective, 3, backend="optuna", sampler=sampler)
    return losses


def sft_trainer(base, out, model=None, peft_config=None, **changes):
    texts = datasets.Dataset.from_dict({"text": sentences(48)})
    settings = arguments(trl.SFTConfig, out, **changes)
    return trl.SFTTrainer(
        model or llama(base),
        settings,
        train_dataset=texts,
        eval_dataset=texts.take(7),
        peft_config=peft_config,
    )


def lora_trainer(base, out, model=None, **changes):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return sft_trainer(base, out, model, config, **changes)


def dpo_trainer(base, out, **changes):
    columns = {name: sentences(48, i) for i, name in enumerate(("prompt", "chosen", "rejected"))}
    settings = arguments(trl.DPOConfig, out, **changes)
    return trl.DPOTrainer(
        llama(base), args=settings, train_dataset=datasets.Dataset.from_dict(columns)
    )


TRAINERS = {"plain": plain_trainer, "sft": sft_trainer, "lora": lora_trainer, "dpo": dpo_trainer}


def sharded(trainer, stage, **options):
    trainer.remove_callback(hf.PrinterCallback)
    if stage is None:
        return trainer
    return shardwise.transformers.shard(trainer, stage=stage, **UNITS, **options)


def log_of(trainer):
    wanted = ("loss", "grad_norm", "learning_rate", "eval_loss")
    entries = [
        {key: each[key] for key in wanted if key in each} for each in trainer.state.log_history
    ]
    return [each for each in entries if each]


def train(make, base, out, stage, resume=None, **changes):
    trainer = sharded(make(base, out, **changes), stage)
    trainer.train(resume and str(resume))
    return log_of(trainer)


def parts():
    torch.manual_seed(0)
    optimizer = adamw(model := Net())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return model, optimizer, scheduler, torch.utils.data.DataLoader(token_rows(48) % 17, 3)


def accelerator_for(stage, **settings):
    if stage is None:
        return accelerate.Accelerator(cpu=DEVICE == "cpu", **settings)
    return shardwise.accelerate.Accelerator(stage=stage, units=Block, **settings)


def accelerate_loop(base, out, stage, resume=None, **settings):
    """It saves after two of its four steps, and resumes there."""
    accelerator = accelerator_for(stage, gradient_accumulation_steps=2, **settings)
    model, optimizer, scheduler, loader = accelerator.prepare(*parts())
    if resume:
        accelerator.load_state(resume)
    log = []
    for batch in accelerator.skip_first_batches(loader, 4 if resume else 0):
        with accelerator.accumulate(model):
            accelerator.backward(loss := loss_of(model, batch))
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.3)
                log.append({"loss": loss.item(), "grad_norm": norm.item()})
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and len(log) == 2 and not resume:
            accelerator.save_state(out / "checkpoint-2", safe_serialization=False)
    weights = accelerator.get_state_dict(model)
    return [*log, {name: value.float().mean().item() for name, value in weights.items()}]


def fabric_for(stage, package=lightning, strategy=None, **settings):
    name = {None: "ddp", 2: "shardwise", 3: "shardwise_zero3"}[stage]
    fabric = package.Fabric(accelerator=DEVICE, devices=2, strategy=strategy or name, **settings)
    if DEVICE != "cpu":  # Lightning's own option would not let two ranks share a GPU.
        fabric.strategy.parallel_devices = [torch.device("cuda:0")] * 2
    fabric.launch()
    return fabric


def fabric_loop(base, out, stage, resume=None, **settings):
    fabric = fabric_for(stage, **settings)
    model, optimizer, scheduler, loader = parts()
    model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "done": 0}
    if resume:
        fabric.load(resume, state)
    log = []
    for batch in list(fabric.setup_dataloaders(loader))[state["done"] :]:
        state["done"] += 1
        with fabric.no_backward_sync(model, enabled=state["done"] % 2 == 1):
            fabric.backward(loss := loss_of(model, batch))
        if state["done"] % 2 == 0:
            norm = fabric.clip_gradients(model, optimizer, max_norm=0.3)
            log.append({"loss": loss.item(), "grad_norm": norm.item()})
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if state["done"] == 4:
            fabric.save(out / "checkpoint-2", state)
    return [*log, {name: value.float().mean().item() for name, value in model.state_dict().items()}]


def run(name, base, out, stage, resume=None):
    if name in TRAINERS:
        return train(TRAINERS[name], base, out, stage, resume)
    return {"accelerate": accelerate_loop, "fabric": fabric_loop}[name](base, out, stage, resume)


def expect_as_on_ddp(stage, program, folder, tolerance=1e-5):
    """`program(stage, folder)` returns numbers or tensors."""
    expected = on_ranks(2, lambda rank: program(None, folder / "ddp"))
    actual = on_ranks(2, lambda rank: program(stage, folder / "ours"))
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return actual


PROGRAMS = [*TRAINERS, "accelerate", "fabric"]

if __name__ == "__main__":
    base, out, stage = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    logs = {}
    for name in PROGRAMS:
        straight = run(name, base, out / name, stage)
        torch.distributed.barrier()
        logs[name] = (
            straight,
            run(name, base, out / "resumed" / name, stage, out / name / "checkpoint-2"),
        )
    if torch.distributed.get_rank() == 0:
        (out / "logs.json").write_text(json.dumps(logs))
