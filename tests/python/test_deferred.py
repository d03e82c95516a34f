"""What a program does to a model before its weights are read has its usual result."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.torch._shard.released import is_deferred
from shardwise.transformers import from_pretrained
from tiny_models import LORA, TEXT, expect_same, on_meta, save_llama
from training import expect_weights

pytestmark = pytest.mark.filterwarnings("ignore")


def without_first_layer(model, folder):
    del model.model.layers[0]
    return model


def written_to(model, folder):
    model.model.norm.weight.data.zero_()
    model.load_state_dict({"lm_head.weight": torch.ones(40, 16)}, strict=False)
    model.model.layers[0].mlp.up_proj.weight.data = torch.ones(32, 16)
    return model


def resized(model, folder):
    model.resize_token_embeddings(50)
    return model


def with_dora(model, folder):
    return peft.get_peft_model(model, peft.LoraConfig(**LORA, use_dora=True))


CHANGES = {
    "only its trunk": lambda model, _: nn.Sequential(model.model, nn.Linear(16, 2)).to("cpu"),
    "a copy": lambda model, _: copy.deepcopy(model),
    "a pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "cast": lambda model, _: model.bfloat16(),
    "a trained adapter": peft.PeftModel.from_pretrained,
    **{each.__name__: each for each in (without_first_layer, written_to, resized, with_dora)},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_sharding_has_its_usual_result(name, tmp_path):
    kind, base = hf.LlamaForCausalLM, save_llama(tmp_path / "base")
    trained = peft.LoraConfig(**LORA, init_lora_weights=False)
    peft.get_peft_model(kind.from_pretrained(base), trained).save_pretrained(tmp_path / "adapter")

    def changed(model):
        torch.manual_seed(0)
        return CHANGES[name](model, tmp_path / "adapter")

    @on_ranks(2)
    def _(rank):
        model = changed(from_pretrained(kind, base))
        assert name == "a pickle" or any(map(is_deferred, model.parameters()))
        expect_weights(swt.shard(model, stage=3)[0], changed(kind.from_pretrained(base)), 0)


def test_files_that_are_replaced_before_they_are_read_are_an_error(tmp_path):
    model = from_pretrained(hf.LlamaForCausalLM, save_llama(tmp_path))
    save_llama(tmp_path, seed=1)
    for use in model.lm_head.weight.sum, lambda: on_ranks(2, lambda rank: swt.shard(model)):
        with pytest.raises(shardwise.FileError, match="has changed since from_pretrained"):
            use()


def test_a_use_that_cannot_read_a_parameter_is_an_error(tmp_path):
    other = nn.Linear(16, 40, bias=False)
    other.weight.data = from_pretrained(hf.LlamaForCausalLM, save_llama(tmp_path)).lm_head.weight
    with pytest.raises(RuntimeError, match="has not been read yet"):
        other(torch.ones(16))


@pytest.mark.parametrize("reader", [0, 1])
def test_ranks_may_differ_in_what_they_have_read(reader, tmp_path):
    plain = hf.LlamaForCausalLM.from_pretrained(save_llama(tmp_path))

    @on_ranks(2)
    def _(rank):
        model = from_pretrained(hf.LlamaForCausalLM, tmp_path)
        if rank == reader:
            assert_close(model.lm_head.weight.sum(), plain.lm_head.weight.sum())
        expect_same(swt.shard(model, stage=3)[0], plain, TEXT)
        model = (from_pretrained if rank == 0 else on_meta)(hf.LlamaForCausalLM, tmp_path)
        expect_same(swt.shard(model, stage=3)[0], plain, TEXT)
