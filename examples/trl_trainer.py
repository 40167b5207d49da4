"""Fine-tunes GPT-2 with TRL's SFTTrainer within a memory budget. DPO and GRPO attach alike."""

import argparse
import tempfile
from pathlib import Path

import datasets
import torch
import trl

import refleet as fleet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8, with empty lines between paragraphs")
parser.add_argument("--model", default="openai-community/gpt2", help="on the hub, or a folder")
parser.add_argument("--memory-budget", default="1GiB")
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()

paragraphs = [part for part in options.text.read_text("utf-8-sig").split("\n\n") if part.strip()]
with tempfile.TemporaryDirectory() as folder:
    settings = trl.SFTConfig(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        max_length=512,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
    )
    data = datasets.Dataset.from_dict({"text": paragraphs})
    trainer = trl.SFTTrainer(options.model, settings, train_dataset=data)
    attached = fleet.attach(trainer, options.memory_budget, exact=False)  # the one added line
    trainer.train()
print(attached.report())
