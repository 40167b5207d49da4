"""Fine-tunes GPT-2 with transformers' Trainer, keeping each step within a memory budget."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import transformers

import refleet as fleet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8, with empty lines between paragraphs")
parser.add_argument(
    "--model", default="openai-community/gpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--memory-budget", default="1.5GiB")
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()

# Make the budget once and reuse it, since it learns from each step what is best to recompute.
budget = fleet.memory_budget(options.memory_budget)


class BudgetedTrainer(transformers.Trainer):
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with budget:
            return super().training_step(*args, **kwargs)


tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_cache=False)
paragraphs = [part for part in options.text.read_text("utf-8-sig").split("\n\n") if part.strip()]
rows: Any = [tokenizer(part, truncation=True, max_length=512) for part in paragraphs]
with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder, max_steps=options.steps, per_device_train_batch_size=4, save_strategy="no"
    )
    padding = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    BudgetedTrainer(model, settings, padding, rows).train()
print(budget.report())
