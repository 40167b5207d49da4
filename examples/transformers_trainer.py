"""Fine-tunes GPT-2 with transformers' Trainer, keeping each step within a memory budget."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import transformers

import refleet as fleet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8, with empty lines between paragraphs")
parser.add_argument("--model", default="openai-community/gpt2", help="on the hub, or a folder")
parser.add_argument("--memory-budget", default="1GiB")
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()

tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
paragraphs = [part for part in options.text.read_text("utf-8-sig").split("\n\n") if part.strip()]
rows: Any = [tokenizer(part, truncation=True, max_length=512) for part in paragraphs]
padding = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder, max_steps=options.steps, per_device_train_batch_size=4, save_strategy="no"
    )
    trainer = transformers.Trainer(model, settings, padding, rows)
    attached = fleet.attach(trainer, options.memory_budget, exact=False)  # the one added line
    trainer.train()
print(attached.report())
