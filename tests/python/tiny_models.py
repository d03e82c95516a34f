"""Tiny models of Transformers', and their data, saved as published ones are."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

from training import DEVICE, expect_weights

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

WORDS = 40
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def llama_config(**changes):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.LlamaConfig(**{**SIZES, **tokens, "tie_word_embeddings": True, **changes})


def save_model(folder, kind, config, seed=0, **options):
    """No weight keeps its first value, so a load that misses one shows."""
    torch.manual_seed(seed)
    model = kind(config)
    with torch.no_grad():
        for param in model.parameters():
            param += 0.05 * torch.randn_like(param)
    model.save_pretrained(folder, **options)
    return folder


def save_llama(folder, seed=0, **changes):
    vocabulary = {f"w{number}": number for number in range(WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return save_model(folder, transformers.LlamaForCausalLM, llama_config(**changes), seed)


def token_rows(count, length=8, seed=0):
    return torch.randint(4, WORDS, (count, length), generator=torch.Generator().manual_seed(seed))


def sentences(count, seed=0):
    """Their lengths differ."""
    rows = token_rows(count, seed=seed).tolist()
    return [" ".join(f"w{each}" for each in row[: 4 + row[0] % 5]) + " " for row in rows]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


TEXT = {"input_ids": token_rows(2)}
LORA = {"r": 4, "target_modules": ["q_proj", "up_proj"]}


def on_meta(kind, name):
    with torch.device("meta"):
        return kind(transformers.AutoConfig.from_pretrained(name))


@torch.no_grad()
def expect_same(model, plain, inputs):
    expect_weights(model, plain, 0)
    outputs = model.eval()(**{key: value.to(DEVICE) for key, value in inputs.items()})[0]
    assert_close(outputs.cpu(), plain.eval()(**inputs)[0], rtol=1e-4, atol=1e-5)
