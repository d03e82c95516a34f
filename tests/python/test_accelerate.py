"""Our Accelerator prepares, saves and loads as Accelerate's own does on DDP."""

import functools

import pytest
from torch import nn
from torch.testing import assert_close

import trainers as t
from ranks import on_ranks
from trainers import expect_as_on_ddp
from training import Block, Net, adamw, loss_of, seeded, tokens

pytestmark = pytest.mark.filterwarnings("ignore")
STAGES = pytest.mark.parametrize("stage", [2, 3])


def step(accelerator, models, optimizer, number):
    batch = tokens(number, accelerator.process_index)
    accelerator.backward(sum(loss_of(model, batch) for model in models))
    norm = accelerator.clip_grad_norm_([p for each in models for p in each.parameters()], 0.3)
    optimizer.step()
    optimizer.zero_grad()
    return norm


@STAGES
@pytest.mark.parametrize("order", ["model first", "optimizer first", "optimizer made later"])
def test_a_model_and_its_optimizer_may_be_prepared_apart(order, stage, tmp_path):
    def program(stage, out):
        accelerator = t.accelerator_for(stage)
        optimizer = adamw(model := seeded(Net))
        if order == "optimizer first":
            optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(model)
        else:
            model = accelerator.prepare(model)
            optimizer = accelerator.prepare(optimizer if order == "model first" else adamw(model))
        assert stage is None or optimizer.optimizer.engine.stage == stage
        norms = [step(accelerator, [model], optimizer, number) for number in range(3)]
        return norms, accelerator.get_state_dict(model)

    expect_as_on_ddp(stage, program, tmp_path)


@STAGES
def test_several_models_with_one_optimizer_are_saved_under_automatic_names(stage, tmp_path):
    def program(stage, out):
        naming = t.accelerate.utils.ProjectConfiguration(out, automatic_checkpoint_naming=True)
        accelerator = t.accelerator_for(stage, project_config=naming)
        nets = [seeded(functools.partial(Net, layers=1), seed) for seed in range(3)]
        for net in nets:
            net.head.weight = nn.Parameter(net.head.weight.detach().clone())
        nets[2].requires_grad_(False)
        *models, optimizer = accelerator.prepare(*nets[:2], adamw(nn.ModuleList(nets[:2])))
        models.append(accelerator.prepare_model(nets[2], evaluation_mode=True))
        norms = [step(accelerator, models, optimizer, 0)]
        accelerator.save_state()
        norms.append(step(accelerator, models, optimizer, 1))
        accelerator.wait_for_everyone()
        accelerator.load_state()
        norms += [step(accelerator, models, optimizer, number) for number in (1, 2)]
        assert norms[1] == norms[2]
        return norms, [accelerator.get_state_dict(model) for model in models]

    expect_as_on_ddp(stage, program, tmp_path)


def test_a_state_loads_on_other_ranks_and_hooks_get_the_whole_weights(tmp_path):
    def prepared(stage, seed):
        accelerator = t.accelerator_for(stage)
        optimizer = adamw(model := seeded(Net, seed))
        return accelerator, *accelerator.prepare(model, optimizer)

    @on_ranks(2)
    def saved(rank):
        accelerator, model, optimizer = prepared(3, 0)
        step(accelerator, [model], optimizer, 0)
        accelerator.save_state(tmp_path / "plain")
        seen = []
        accelerator.register_save_state_pre_hook(
            lambda models, weights, _: seen.append(weights.pop())
        )
        accelerator.save_state(tmp_path / "hooked")
        return seen[0], optimizer.state_dict()["state"]

    assert not [*tmp_path.glob("*/model.safetensors"), *tmp_path.glob("*/optimizer.bin")]

    @on_ranks(3)
    def _(rank):
        for name in ("plain", "hooked"):
            accelerator, model, optimizer = prepared(2, 1)
            accelerator.load_state(tmp_path / name)
            assert_close((model.state_dict(), optimizer.state_dict()["state"]), saved)


@pytest.mark.parametrize("stages", [(3, None), (None, 3)])
def test_the_later_of_two_kinds_of_state_in_one_folder_is_loaded(stages, tmp_path):
    def prepared(stage, seed):
        accelerator = t.accelerator_for(stage)
        accelerator.prepare(model := seeded(Block, seed), adamw(model))
        return accelerator, model

    def save(stage, seed, rank):
        prepared(stage, seed)[0].save_state(tmp_path)

    for seed, stage in enumerate(stages):
        on_ranks(2, functools.partial(save, stage, seed))

    @on_ranks(2)
    def _(rank):
        accelerator, model = prepared(2, 5)
        accelerator.load_state(tmp_path)
        assert_close(model.state_dict(), seeded(Block, 1).state_dict())
