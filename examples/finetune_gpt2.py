"""Fine-tunes GPT-2 on the paragraphs of a text file under a memory budget, whole or with LoRA."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
import transformers

import refleet as fleet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8, with empty lines between paragraphs")
parser.add_argument(
    "--model", default="openai-community/gpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--device", help="default: a GPU if there is one")
parser.add_argument("--memory-budget", default="1GiB")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--lora", action="store_true", help="needs peft")
parser.add_argument("--state", type=Path, help="a folder to save in, and to resume from")
options = parser.parse_args()

try:
    found = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(options.device or found or "cpu")
    torch.empty(0, device=device)
except (AssertionError, ImportError, RuntimeError) as error:
    parser.error(f"there is no device '{options.device}': {str(error).splitlines()[0]}")
on_gpu = device.type != "cpu"
if on_gpu:
    own = (fleet.init().local_rank or 0) % torch.accelerator.device_count()
    device = torch.device(device.type, own if device.index is None else device.index)
    torch.accelerator.set_device_index(device)

torch.manual_seed(0)
random.seed(0)
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
model.to(device).train()
text = options.text.read_text("utf-8-sig")
paragraphs = [part + tokenizer.eos_token for part in text.split("\n\n") if part.strip()]


def loss_fn(input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
    labels = input_ids.masked_fill(attention_mask == 0, -100)
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        return model(input_ids, attention_mask=attention_mask, labels=labels, use_cache=False).loss


inner = torch.optim.AdamW(model.parameters(), lr=1e-3 if options.lora else 5e-5)
optimizer = fleet.distributed_optimizer(inner, model=model, max_grad_norm=1.0)
# With an optimizer, each call of `step` runs forward, backward and the update of the weights.
step = fleet.compile(loss_fn, model, options.memory_budget, exact=False, optimizer=optimizer)

resumes = options.state is not None and options.state.exists()
done = fleet.load(options.state, model, optimizer)["steps"] if resumes else 0
for number in range(done + 1, options.steps + 1):
    batch = tokenizer(
        random.choices(paragraphs, k=4),
        padding=True,
        truncation=True,
        max_length=512,
        return_tensors="pt",
    ).to(device)
    loss = step(batch["input_ids"], batch["attention_mask"])
    report = step.report()
    print(
        f"step {number}: loss {loss.item():.3f}, {batch['input_ids'].shape[1]} tokens a row, "
        f"peak {report.measured_peak_bytes >> 20} of {report.plain_peak_bytes >> 20} MiB"
    )
    if options.state and (number % 100 == 0 or number == options.steps):
        fleet.save(options.state, model, optimizer, {"steps": number})
