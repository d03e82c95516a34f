"""Fine-tunes a language model with LoRA at stage 3. No rank ever holds the whole base model.

    shardwise run -n 4 -- python finetune_lora.py out --steps 20

Run again with more steps, it resumes. `AutoPeftModelForCausalLM.from_pretrained("out")` opens the
result.
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import shardwise.transformers

parser = argparse.ArgumentParser(description="Fine-tunes a model on a text with LoRA, or resumes.")
parser.add_argument("out", type=Path, help="folder for the checkpoints and the finished adapter")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
parser.add_argument("--text", type=Path, help="by default, Python's language reference")
parser.add_argument("--steps", type=int, default=20, help="in all, with those of earlier runs")
parser.add_argument("--batch", type=int, default=2, help="sequences in a step, on each rank")
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
args = parser.parse_args()

text = args.text.read_text() if args.text else "".join(pydoc_data.topics.topics.values())
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"the text has {len(tokens)} tokens, and a sequence needs {args.length}")
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]

# The base is built on the meta device. Each rank reads its part of it when training begins.
base = shardwise.transformers.from_pretrained(AutoModelForCausalLM, args.model, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

settings = TrainingArguments(
    output_dir=str(args.out),
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=3e-4,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_steps=10,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
)
trainer = shardwise.transformers.shard(Trainer(model, settings, train_dataset=rows), stage=3)
trainer.train(resume_from_checkpoint=any(args.out.glob("checkpoint-*")))
trainer.save_model()
trainer.accelerator.wait_for_everyone()
