"""Models on the meta device and published weights. `from_pretrained` is the reference."""

import contextlib
import functools
import json
import re
import struct
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.transformers import from_pretrained
from tiny_models import (
    LORA,
    SIZES,
    TEXT,
    expect_same,
    llama_config,
    on_meta,
    save_llama,
    save_model,
    size_of,
    token_rows,
)
from training import ANY_DEVICE, DEVICE, STAGES, Net, adamw, expect_weights, seeded, sharded, train

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 384).view(2, 3, 8, 8)}
SMALL_UNITS = {"min_num_params": 200, "compute_device": DEVICE}


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def as_gpt2_was_published(state):
    bare = {name.removeprefix("transformer."): value for name, value in state.items()}
    return {**bare, "h.0.attn.bias": torch.ones(1, 1, 8, 8)}


def as_bert_was_published(state):
    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    return {
        **{old(name): v for name, v in state.items()},
        "cls.seq_relationship.bias": torch.ones(2),
    }


# The class, its configuration, its inputs, and what makes its file like the published one.
MODELS = {
    "gpt2": (
        hf.GPT2LMHeadModel,
        hf.GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2, n_positions=8),
        TEXT,
        as_gpt2_was_published,
    ),
    "bert": (hf.BertForMaskedLM, hf.BertConfig(**SIZES), TEXT, as_bert_was_published),
    "modernbert": (hf.ModernBertForMaskedLM, hf.ModernBertConfig(**SIZES, **TOKENS), TEXT, dict),
    "llama": (hf.LlamaForCausalLM, llama_config(), TEXT, dict),
    "mixtral": (
        hf.MixtralForCausalLM,
        hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11),
        TEXT,
        dict,
    ),
    "t5": (
        hf.T5ForConditionalGeneration,
        hf.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2),
        {**TEXT, "decoder_input_ids": token_rows(2, 3)},
        lambda state: {**state, "lm_head.weight": state["shared.weight"].clone()},
    ),
    "vit": (hf.ViTForImageClassification, hf.ViTConfig(**VISION), PIXELS, dict),
    "resnet": (
        hf.ResNetForImageClassification,
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]),
        PIXELS,
        lambda state: {k: v + 0.25 if "running" in k else v for k, v in state.items()},
    ),
    "llava": (
        hf.LlavaForConditionalGeneration,
        hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**VISION),
            text_config=llama_config(),
            image_token_index=3,
        ),
        {"input_ids": token_rows(2).index_fill(1, torch.arange(4), 3), **PIXELS},
        dict,
    ),
}


def publish(name, folder, **options):
    kind, config, inputs, change = MODELS[name]
    save_model(folder, kind, config, **options)
    if change is not dict:
        rewrite(folder, change)
    return kind, inputs


def deferred_and_sharded(kind, name, stage, **options):
    return swt.shard(from_pretrained(kind, name, **options), stage=stage, **SMALL_UNITS)[0]


def sharded_and_loaded(kind, name, stage, **options):
    model = on_meta(kind, name)
    swt.shard(model, adamw(model), stage, **SMALL_UNITS)
    swt.load(name, model, **options)
    return model


WAYS = pytest.mark.parametrize("make", [deferred_and_sharded, sharded_and_loaded])


@ANY_DEVICE
@WAYS
@pytest.mark.parametrize("name", MODELS)
def test_weights_load_with_transformers_own_renaming_and_conversion(name, make, tmp_path):
    kind, inputs = publish(name, tmp_path / "in")
    stored = load_file(tmp_path / "in" / "model.safetensors")
    plain = kind.from_pretrained(tmp_path / "in")
    plain.save_pretrained(tmp_path / "plain")
    assert (
        name in ("llama", "modernbert", "t5", "resnet") or stored.keys() - plain.state_dict().keys()
    )

    @on_ranks(3)
    def _(rank):
        for stage in (2, 3):
            expect_same(model := make(kind, tmp_path / "in", stage), plain, inputs)
        if rank == 0:
            model.save_pretrained(tmp_path / "out")

    assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("out", "plain")))


@WAYS
@pytest.mark.parametrize("form", ["index", "pickle", "variant"])
def test_other_forms_of_the_files_load_too(form, make, tmp_path):
    saving = {"index": {"max_shard_size": "20KB"}, "variant": {"variant": "best"}}.get(form, {})
    kind, inputs = publish("mixtral", tmp_path, **saving)
    if form == "pickle":
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    assert not (tmp_path / "model.safetensors").exists()
    options = saving if form == "variant" else {}
    plain = kind.from_pretrained(tmp_path, **options)
    on_ranks(2, lambda rank: expect_same(make(kind, tmp_path, 3, **options), plain, inputs))


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_each_rank_reads_only_its_part(name, tmp_path):
    kind, config, _, _ = MODELS[name]
    wide = type(config)(**{**config.to_dict(), "intermediate_size": 8192, "num_hidden_layers": 4})
    size = (save_model(tmp_path, kind, wide) / "model.safetensors").stat().st_size

    @on_ranks(2)
    def _(rank):
        deferred_and_sharded(kind, tmp_path, 3)  # It imports all that the second needs.
        before = bytes_read()
        deferred_and_sharded(kind, tmp_path, 3)
        assert 0.25 * size < bytes_read() - before < 0.7 * size


def test_a_missing_weight_is_an_error_unless_it_is_to_be_initialized(tmp_path):
    publish("bert", tmp_path)
    kind = hf.BertForSequenceClassification
    plain = kind.from_pretrained(tmp_path)
    with pytest.raises(shardwise.ArgumentError, match="strict=False.*classifier.weight"):
        from_pretrained(kind, tmp_path)

    @on_ranks(2)
    def _(rank):
        model = swt.shard(on_meta(kind, tmp_path), stage=3, **SMALL_UNITS)[0]
        before = model.bert.embeddings.LayerNorm.weight.clone()
        with pytest.raises(shardwise.ArgumentError, match="missing: .*classifier.weight"):
            swt.load(tmp_path, model)
        assert_close(model.bert.embeddings.LayerNorm.weight.clone(), before)
        with pytest.warns(match="classifier.weight.*not in the model: cls.predictions"):
            swt.load(tmp_path, model, strict=False)
        for each in model, deferred_and_sharded(kind, tmp_path, 3, strict=False):
            assert_close(each.bert.encoder.state_dict(), plain.bert.encoder.state_dict())
            assert 0.01 < each.classifier.weight.std() < 0.03 and not each.classifier.bias.any()


def test_what_does_not_fit_gets_an_error_that_names_it(tmp_path, monkeypatch):
    kind, _ = publish("t5", tmp_path / "t5")
    rewrite(tmp_path / "t5", lambda state: {**state, "lm_head.weight": state["shared.weight"] + 1})
    save_llama(tmp_path / "llama")
    monkeypatch.chdir(tmp_path)

    @on_ranks(2)
    def _(rank):
        with pytest.raises(shardwise.ArgumentError, match="tied here, but different there"):
            sharded_and_loaded(kind, "t5", 3)
        model = on_meta(hf.LlamaForCausalLM, "llama")
        model.resize_token_embeddings(50, mean_resizing=False)
        with pytest.raises(shardwise.ArgumentError, match="another shape: .*embed_tokens"):
            swt.load("llama", swt.shard(model, stage=3)[0])
        model = deferred_and_sharded(hf.AutoModelForCausalLM, "llama", 3)
        with pytest.raises(shardwise.FileError, match="llama/step-5"):  # It is not sent to the Hub.
            swt.load("llama/step-5", model)
        with pytest.raises(shardwise.FileError, match="has no model.safetensors"):
            swt.load(".", model)


def test_weights_that_transformers_has_left_on_meta_must_be_loaded(tmp_path):
    plain = hf.AutoModelForCausalLM.from_pretrained(save_llama(tmp_path))

    @on_ranks(2)
    def _(rank):
        model = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map="meta", use_kernels=False
        )
        swt.shard(model, stage=3)
        with pytest.raises(shardwise.OrderError, match="shardwise.torch.load"):
            model(**TEXT)
        swt.load(tmp_path, model)
        expect_same(model, plain, TEXT)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_meta_starts_as_its_constructor_would(name, tmp_path):
    kind, _ = publish(name, tmp_path)
    plain = kind(hf.AutoConfig.from_pretrained(tmp_path))

    @on_ranks(2)
    def _(rank):
        model = swt.shard(on_meta(kind, tmp_path), stage=3, **SMALL_UNITS)[0]
        assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            if theirs.std() == 0:
                assert_close(ours.detach(), theirs.detach())
            elif theirs.numel() >= 256:
                assert 0.75 < ours.detach().std() / theirs.std() < 1.33


@ANY_DEVICE
@STAGES
@pytest.mark.parametrize("empty", [lambda: torch.device("meta"), accelerate.init_empty_weights])
def test_only_rank_0_needs_values_even_with_tied_weights(stage, empty, tmp_path):
    plain = hf.AutoModelForCausalLM.from_pretrained(save_llama(tmp_path))

    def make(rank):
        torch.manual_seed(0)
        with empty() if rank else contextlib.nullcontext():
            return Net(), hf.AutoModelForCausalLM.from_config(plain.config)

    @on_ranks(2)
    def _(rank):
        net, llama = make(rank)
        llama = llama if rank else hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        expect_same(swt.shard(llama, adamw(llama), stage, **SMALL_UNITS)[0], plain, TEXT)
        to_empty = functools.partial(nn.Module.to_empty, device=DEVICE, recurse=False)
        net, optimizer = swt.shard(net, adamw(net), stage, param_init_fn=to_empty, **SMALL_UNITS)
        train(net, optimizer, [rank])
        train(expected := seeded(Net), adamw(expected), range(2))
        expect_weights(net, expected)


def test_mixed_precision_saves_what_from_pretrained_does_not_round(tmp_path):
    plain = hf.AutoModelForCausalLM.from_pretrained(save_llama(tmp_path / "in"))

    @on_ranks(1)
    def _(rank):
        model = swt.shard(plain, adamw(plain), mixed_precision=True)[0]
        model.save_pretrained(tmp_path / "out")
        assert model.dtype == torch.bfloat16

    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=0)


# PEFT.


@ANY_DEVICE
@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"modules_to_save": ["lm_head", "norm"]}, {"target_modules": ["embed_tokens", "v_proj"]}],
)
def test_a_base_loads_under_pefts_wrappers_and_new_adapters_change_nothing(
    settings, defers, tmp_path
):
    plain = hf.LlamaForCausalLM.from_pretrained(save_llama(tmp_path / "base"))
    inputs = TEXT["input_ids"]

    @on_ranks(2)
    def outputs(rank):
        base = (from_pretrained if defers else on_meta)(type(plain), tmp_path / "base")
        model = peft.get_peft_model(base, peft.LoraConfig(**{**LORA, **settings}))
        model, optimizer = swt.shard(model, adamw(model), 3, **SMALL_UNITS)
        if not defers:
            swt.load(tmp_path / "base", model)
        batch = inputs.to(DEVICE)
        before = model(batch, labels=batch)
        before.loss.backward()
        optimizer.step()
        after = model(batch).logits
        if rank == 0:
            model.save_pretrained(tmp_path / "adapter")
        return before.logits.detach().cpu(), after.detach().cpu()

    assert_close(outputs[0], plain(inputs).logits, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(*outputs, atol=1e-4)
    tuned = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter")
    assert_close(outputs[1], tuned(inputs).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, use_dora=True),
        peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
    ],
)
def test_adapters_whose_first_values_are_lost_on_meta_are_an_error(config, tmp_path):
    model = peft.get_peft_model(on_meta(hf.LlamaForCausalLM, save_llama(tmp_path)), config)
    with pytest.raises(shardwise.ArgumentError, match="PEFT's .* has lost its first values"):
        on_ranks(1, lambda rank: swt.shard(model, adamw(model), 3))


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_saving_and_loading_adapters_reads_no_frozen_weight(mixed_precision, tmp_path):
    base = hf.LlamaForCausalLM.from_pretrained(save_llama(tmp_path / "base"))
    model = peft.get_peft_model(base, peft.LoraConfig(**LORA))
    model.save_pretrained(tmp_path / "plain")

    @on_ranks(2)
    def _(rank):
        swt.shard(model, adamw(model), 3, mixed_precision=mixed_precision)
        with torch.profiler.profile() as profile:
            model.save_pretrained(tmp_path / f"{rank}")
            model.load_adapter(tmp_path / "plain", "default")
        reads = [each.name for each in profile.events() if each.name.startswith("shardwise::read")]
        assert reads and all("lora_" in name for name in reads)

    saved = [load_file(tmp_path / each / "adapter_model.safetensors") for each in ("1", "plain")]
    assert_close(*saved, rtol=0, atol=0)


# Checkpoints without the frozen weights.


@ANY_DEVICE
def test_a_checkpoint_without_the_base_is_small_and_notices_another(tmp_path):
    for seed in (0, 1):
        save_llama(tmp_path / f"{seed}", seed, hidden_size=256, intermediate_size=512)

    def make(base, stage, **options):
        model = from_pretrained(hf.LlamaForCausalLM, tmp_path / base)
        model = peft.get_peft_model(model, peft.LoraConfig(**{**LORA, "r": 32}))
        return swt.shard(model, adamw(model), stage, compute_device=DEVICE, **options)

    def step(model, optimizer):
        model(batch := TEXT["input_ids"].to(DEVICE), labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {k: v.detach().cpu() for k, v in model.named_parameters() if v.requires_grad}

    @on_ranks(3)
    def expected(rank):
        step(*(both := make("0", 3)))
        swt.save(tmp_path / "saved", *both, skip_frozen=True)
        return step(*both)

    assert size_of(tmp_path / "saved") < 1.1 * 3 * sum(each.nbytes for each in expected.values())

    @on_ranks(2)
    def _(rank):
        with pytest.raises(shardwise.ArgumentError, match="other frozen weights"):
            swt.load(tmp_path / "saved", *make("1", 3))
        swt.load(tmp_path / "saved", *make("0", 3, mixed_precision=True))
        swt.load(tmp_path / "saved", *(both := make("0", 2)))
        assert_close(step(*both), expected, rtol=1e-4, atol=1e-5)


def test_the_checksum_of_frozen_weights_is_as_the_format_says(tmp_path):
    xxh3 = pytest.importorskip("xxhash").xxh3_64_intdigest

    def make():
        net = Net().bfloat16()
        net.blocks[1].requires_grad_(False)
        return net

    on_ranks(3, lambda rank: swt.save(tmp_path, *sharded(make, adamw, 3), skip_frozen=True))
    total = 0
    for name, param in seeded(make).named_parameters():
        if not param.requires_grad:
            total += (seed := xxh3(f"{name}[{','.join(map(str, param.shape))}]".encode()))
            for number, block in enumerate(param.flatten().split(64)):
                total += xxh3(struct.pack(f"<{len(block)}f", *block.tolist()), seed + number)
    manifest = json.loads((tmp_path / "shardwise-manifest.json").read_text())
    assert manifest["frozen_checksum"] == f"{total % 2**64:016x}"


def test_a_private_name_that_is_missing_is_named(tmp_path, monkeypatch):
    model = hf.LlamaForCausalLM.from_pretrained(save_llama(tmp_path))
    monkeypatch.delattr("transformers.core_model_loading.dot_natural_key")
    with pytest.raises(shardwise.UnavailableError, match="lacks transformers.*dot_natural_key"):
        on_ranks(1, lambda rank: swt.load(tmp_path, swt.shard(model)[0]))
