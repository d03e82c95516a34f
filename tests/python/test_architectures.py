"""Real architectures in tiny configurations, with small units, match one plain process."""

import copy

import pytest
import timm
import torch
import transformers
from torch.testing import assert_close

import shardwise.torch as swt
from ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = 40
SIZES = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
TEXT = dict(vocab_size=WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = {**SIZES, **TEXT, "num_key_value_heads": 2}
ENCODER_DECODER = dict(
    **TEXT,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    d_model=16,
    decoder_start_token_id=1,
)
VISION = {**SIZES, "image_size": 16, "patch_size": 8}


def words(*shape):
    return torch.randint(4, WORDS, shape)


def text(rank):
    batch = words(2, 6 + rank)
    return {"input_ids": batch, "labels": batch}


def images(rank):
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def speech(rank):
    return {"input_values": torch.randn(2, 200), "labels": words(2, 3)}


def spectra(rank):
    return {"input_features": torch.randn(2, 8, 12), "labels": words(2, 3)}


def pairs(rank):
    return {
        "input_ids": words(2, 5),
        "pixel_values": torch.randn(2, 3, 16, 16),
        "return_loss": True,
    }


def text_or_image(rank):
    batch = text(rank)
    if rank == 0:
        batch["input_ids"][:, :4] = 3
        batch["pixel_values"] = torch.randn(2, 3, 16, 16)
    return batch


def causal(**changes):
    return "AutoModelForCausalLM", {**DECODER, **changes}, text


def masked(**changes):
    return "AutoModelForMaskedLM", {**SIZES, **TEXT, **changes}, text


# For each type of model: its class, its configuration, and what makes a rank's batch.
TRANSFORMERS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "phi", "olmo2", "gpt_neox"), causal()),
    **dict.fromkeys(("gpt2", "bloom", "falcon", "starcoder2"), causal()),
    **dict.fromkeys(("gemma2", "qwen3"), causal(head_dim=8)),
    "opt": causal(ffn_dim=24, word_embed_proj_dim=8, layerdrop=0.4),
    "mixtral": causal(num_local_experts=4, output_router_logits=True),
    "mamba": causal(state_size=4),
    **dict.fromkeys(("bert", "roberta", "deberta-v2"), masked()),
    **dict.fromkeys(("albert", "electra"), masked(embedding_size=8)),
    "distilbert": masked(hidden_dim=24),
    "xlm": masked(),
    "t5": (
        "AutoModelForSeq2SeqLM",
        dict(
            **TEXT, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0
        ),
        text,
    ),
    "bart": ("AutoModelForSeq2SeqLM", ENCODER_DECODER, text),
    "vit": ("AutoModelForImageClassification", VISION, images),
    "clip": ("AutoModel", dict(text_config={**SIZES, **TEXT}, vision_config=VISION), pairs),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        dict(**ENCODER_DECODER, num_mel_bins=8, max_source_positions=6, begin_suppress_tokens=None),
        spectra,
    ),
    "wav2vec2": (
        "AutoModelForCTC",
        dict(
            **{**SIZES, **TEXT, "num_hidden_layers": 4},
            **dict(conv_dim=(8, 8), conv_stride=(4, 4), conv_kernel=(8, 8), mask_time_prob=0),
            **dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, layerdrop=0.5),
            ctc_loss_reduction="mean",
        ),
        speech,
    ),
    "llava": (
        "AutoModelForImageTextToText",
        dict(
            text_config={**DECODER, "model_type": "llama"},
            vision_config={**VISION, "model_type": "clip_vision_model"},
            image_token_index=3,
        ),
        text_or_image,
    ),
}
TIMM = {
    # One of its many ReLUs may get an input within rounding of zero, and then the gradient jumps.
    "test_resnet": dict(act_layer="silu"),
    "test_efficientnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_vit": dict(img_size=32),
    "swin_tiny_patch4_window7_224": dict(
        img_size=32, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4
    ),
}


def from_transformers(name):
    kind, settings, _ = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
    return getattr(transformers, kind).from_config(config).train()


def make(name):
    torch.manual_seed(0)
    if name in TIMM:
        return timm.create_model(name, num_classes=3, **TIMM[name])
    return from_transformers(name)


def train(name, model, optimizer, ranks):
    """A rank's seed sets its batch, its dropout and the layers that it drops."""
    for step in range(3):
        for rank in ranks:
            transformers.set_seed(10 * step + rank)
            if name in TIMM:
                loss = (model(torch.randn(4, 3, 32, 32)) - 1).square().mean()
            else:
                loss = model(**TRANSFORMERS[name][2](rank)).loss
            (loss / len(ranks)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return {key: param.detach().clone() for key, param in model.named_parameters()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


def every_module_with_parameters(module):
    return next(module.parameters(), None) is not None


@pytest.mark.parametrize("name", [*TRANSFORMERS, *TIMM])
def test_an_architecture_trains_as_in_one_plain_process(name):
    plain = make(name)
    untrained = copy.deepcopy(dict(plain.named_parameters()))
    expected = train(name, plain, sgd(plain), range(2))
    assert max((expected[key] - untrained[key]).abs().max() for key in expected) > 1e-3

    @on_ranks(2)
    def _(rank):
        for stage, options in [
            (2, {"bucket_cap_mb": 0.002}),
            (3, {"min_num_params": 200}),
            (3, {"units": every_module_with_parameters}),
        ]:
            model = make(name)
            model, optimizer = swt.shard(model, sgd(model), stage, poison=True, **options)
            assert_close(train(name, model, optimizer, [rank]), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_generate_other_lengths_and_one_saves_the_model_alone(stage, tmp_path):
    def generate(model, rank):
        prompt = torch.arange(4, 7 + rank)[None]
        return model.eval().generate(prompt, min_new_tokens=2, max_new_tokens=2 + 5 * rank)

    plain = make("gpt2")
    train("gpt2", plain, sgd(plain), range(2))

    @on_ranks(2)
    def _(rank):
        model = make("gpt2")
        model, optimizer = swt.shard(model, sgd(model), stage, min_num_params=200)
        train("gpt2", model, optimizer, [rank])
        assert torch.equal(generate(model, rank), generate(plain, rank))
        if rank == 0:
            model.save_pretrained(tmp_path)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_whisper_generates_under_mixed_precision(stage):
    features = torch.randn(2, 8, 12, generator=torch.Generator().manual_seed(0))
    expected = make("whisper").bfloat16().eval().generate(features.bfloat16(), max_new_tokens=4)

    @on_ranks(2)
    def _(rank):
        model = make("whisper")
        model, _ = swt.shard(model, sgd(model), stage, min_num_params=200, mixed_precision=True)
        assert torch.equal(model.eval().generate(features, max_new_tokens=4), expected)
