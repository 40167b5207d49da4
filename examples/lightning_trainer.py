"""Fine-tunes GPT-2 with Lightning's Trainer, keeping each step within a memory budget."""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers

import refleet as fleet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8, with empty lines between paragraphs")
parser.add_argument("--model", default="openai-community/gpt2", help="on the hub, or a folder")
parser.add_argument("--memory-budget", default="1GiB")
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()

    def training_step(self, batch: Any) -> Any:
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = [part for part in options.text.read_text("utf-8-sig").split("\n\n") if part.strip()]
rows: Any = [tokenizer(part, truncation=True, max_length=512) for part in paragraphs]
padding = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
batches = torch.utils.data.DataLoader(rows, 4, shuffle=True, collate_fn=padding, drop_last=True)

trainer = lightning.Trainer(max_steps=options.steps, logger=False, enable_checkpointing=False)
attached = fleet.attach(trainer, options.memory_budget, exact=False)  # the one added line
trainer.fit(LanguageModel(), batches)
print(attached.report())
