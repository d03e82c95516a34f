"""Real models from the Hugging Face Hub. A test is skipped if the Hub does not serve its model."""

import re
import runpy
import sys
import threading
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import shardwise.torch as swt
from ranks import on_ranks
from shardwise.transformers import from_pretrained
from training import expect_weights

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_lora.py"
TOKENS = torch.arange(1000, 1012).view(2, 6)


def download(name):
    def attempt(rank):
        try:
            for file in ("config.json", "model.safetensors"):
                huggingface_hub.hf_hub_download(name, file)
        except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
            return str(error)

    # In another process, so that the ranks inherit no connection.
    if reason := on_ranks(1, attempt):
        pytest.skip(f"{name} cannot be downloaded: {reason}")


@pytest.mark.parametrize(
    "name, kind",
    [
        ("openai-community/gpt2", hf.AutoModelForCausalLM),
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM),
        ("google-bert/bert-base-uncased", hf.AutoModelForMaskedLM),
        ("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel),
    ],
)
def test_a_model_loads_by_default_and_gives_from_pretraineds_outputs(name, kind):
    download(name)
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if "t5" in name else {})

    @on_ranks(2)
    @torch.no_grad()
    def _(rank):
        plain = kind.from_pretrained(name)
        with torch.device("meta"):
            empty = kind.from_config(plain.config)
        swt.load(name, swt.shard(empty, stage=3)[0])
        for model in empty.eval(), swt.shard(from_pretrained(kind, name), stage=3)[0]:
            expect_weights(model, plain, 0)
            assert_close(model(**inputs)[0], plain(**inputs)[0], rtol=1e-4, atol=1e-4)


def memory_in_use(kind):
    """In bytes, of "Anon" or "Shmem", with a share of each page that others map too."""
    text = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.search(rf"Pss_{kind}: +(\d+)", text)[1])


def test_the_lora_example_never_holds_the_whole_base_and_peft_opens_its_result(tmp_path):
    download(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    (text := tmp_path / "text.txt").write_text("Each rank keeps one shard of the weights. " * 40)

    def run(rank):
        sys.argv[1:] = [str(tmp_path), f"--text={text}", "--steps=2", "--batch=1", "--length=16"]
        start, samples, has_ended = memory_in_use("Anon"), [], threading.Event()

        def sample():
            while not has_ended.wait(0.05):
                samples.append(memory_in_use("Anon") - start)

        threading.Thread(target=sample, daemon=True).start()
        program = runpy.run_path(str(EXAMPLE))
        has_ended.set()
        # The shards are shared memory, of which a rank that is the first to read its peers' is
        # charged more for a while. So they are counted once all have read them.
        own = torch.tensor([[max(samples), memory_in_use("Shmem")]])
        private, shared = program["trainer"].accelerator.gather(own).T
        return int(private.max() + shared.sum() / len(shared))

    peak = on_ranks(4, run)

    @on_ranks(1)
    @torch.no_grad()
    def _(rank):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        whole = sum(param.nbytes for param in model.parameters())
        print(f"peak {peak >> 20} MiB, model {whole >> 20} MiB")
        assert whole / 4 < peak < whole
        tokens = hf.AutoTokenizer.from_pretrained(name)(text.read_text(), return_tensors="pt")
        batch = tokens.input_ids[:, :16]
        tuned = model(batch, labels=batch).loss
        with model.disable_adapter():
            assert tuned < model(batch, labels=batch).loss - 0.01
