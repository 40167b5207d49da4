"""The jobs of `./dev bench trainers`: real trainers on one language model, with random weights."""

import dataclasses
import functools
import itertools
import logging
import random
from collections.abc import Callable
from typing import Any

import datasets
import lightning
import peft
import torch
import transformers as hf
import trl
from trl import DPOTrainer, GRPOTrainer, SFTTrainer

# One generation of GRPO's samples serves this many updates.
GRPO_UPDATES = 10


@dataclasses.dataclass(frozen=True)
class Sizes:
    model: str
    layers: int
    batch: int
    length: int
    steps: int
    folder: str


@dataclasses.dataclass(frozen=True)
class Job:
    """It uses gradient checkpointing on every block, until refleet takes over from that."""

    # What to give to attach().
    target: Any
    model: torch.nn.Module
    # Trains, and then evaluates two batches. Returns the loss of the evaluation.
    run: Callable[[], float]


def be_quiet() -> None:
    hf.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    datasets.disable_progress_bars()
    for name in ("lightning.pytorch", "refleet"):
        logging.getLogger(name).setLevel(logging.ERROR)


@functools.cache
def pretrained(name: str) -> tuple[Any, Any]:
    return hf.AutoConfig.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)


def _model(sizes: Sizes, dtype: torch.dtype = torch.float32, config: Any = None) -> Any:
    config = config or pretrained(sizes.model)[0]
    config.num_hidden_layers, config.use_cache = sizes.layers, False
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]


def _with_lora(model: Any) -> Any:
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets)
    )


def _texts(sizes: Sizes, count: int, longest: int) -> list[str]:
    """Words of one token each. The first text is the longest, so that any run has that length."""
    vocabulary = pretrained(sizes.model)[1].get_vocab()
    words = sorted(f" {word[1:]}" for word in vocabulary if word[0] == "Ġ" and word[1:].isalpha())
    words = [word for word in words if word.isascii()]
    draw = random.Random(longest)
    lengths = [longest, *(draw.randint(longest // 8, longest) for _ in range(count - 1))]
    return ["".join(draw.choices(words, k=length)) for length in lengths]


def _rows(sizes: Sizes) -> tuple[Any, Any]:
    """Tokenized texts, and the function that pads a batch of them."""
    tokenizer = pretrained(sizes.model)[1]
    texts = _texts(sizes, sizes.batch * max(sizes.steps, 2), sizes.length)
    return list(map(tokenizer, texts)), hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def _settings(sizes: Sizes) -> dict[str, Any]:
    """SGD has no state, so the rise in memory is the steps' alone."""
    return {
        "output_dir": sizes.folder,
        "max_steps": sizes.steps,
        "per_device_train_batch_size": sizes.batch,
        "per_device_eval_batch_size": sizes.batch,
        "optim": "sgd",
        "learning_rate": 0.01,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        # TRL's default is bfloat16 autocast, which most CPUs only emulate.
        "bf16": False,
    }


def _of_trainer(trainer: Any, evaluates: bool = True) -> Job:
    def run() -> float:
        loss = trainer.train().training_loss
        return float(trainer.evaluate()["eval_loss"] if evaluates else loss)

    trainer.remove_callback(hf.PrinterCallback)
    return Job(trainer, trainer.model, run)


def _trainer(uses_lora: bool, dtype: torch.dtype, sizes: Sizes) -> Job:
    model = _model(sizes, dtype)
    rows, padding = _rows(sizes)
    settings = hf.TrainingArguments(**_settings(sizes), gradient_checkpointing=True)
    model = _with_lora(model) if uses_lora else model
    return _of_trainer(hf.Trainer(model, settings, padding, rows, rows[: 2 * sizes.batch]))


def _of_trl(kind: Any, settings: Any, columns: dict[str, Any], sizes: Sizes, **more: Any) -> Any:
    data = datasets.Dataset.from_dict(columns)
    return kind(
        _with_lora(_model(sizes)),
        args=settings,
        train_dataset=data,
        eval_dataset=data.take(2 * settings.per_device_eval_batch_size),
        processing_class=pretrained(sizes.model)[1],
        **more,
    )


def _sft(sizes: Sizes) -> Job:
    texts = _texts(sizes, sizes.batch * max(sizes.steps, 2), sizes.length - 1)
    return _of_trainer(
        _of_trl(SFTTrainer, trl.SFTConfig(**_settings(sizes)), {"text": texts}, sizes)
    )


def _dpo(sizes: Sizes) -> Job:
    """A pair is two sequences, so it takes half as many."""
    sizes = dataclasses.replace(sizes, batch=max(sizes.batch // 2, 1))
    count, quarter = sizes.batch * max(sizes.steps, 2), sizes.length // 4
    lengths = {"prompt": quarter, "chosen": 3 * quarter - 1, "rejected": 3 * quarter - 2}
    columns = {name: _texts(sizes, count, length) for name, length in lengths.items()}
    return _of_trainer(_of_trl(DPOTrainer, trl.DPOConfig(**_settings(sizes)), columns, sizes))


def _grpo(sizes: Sizes) -> Job:
    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [ids[0] % 7 for ids in completion_ids]

    settings = trl.GRPOConfig(
        **_settings(sizes),
        num_generations=2,
        num_iterations=GRPO_UPDATES,
        max_completion_length=sizes.length // 2,
        shuffle_dataset=False,
    )
    columns = {"prompt": _texts(sizes, sizes.batch * max(sizes.steps, 2), sizes.length // 2)}
    trainer = _of_trl(GRPOTrainer, settings, columns, sizes, reward_funcs=reward)
    # Its evaluation is nearly all generation.
    return _of_trainer(trainer, evaluates=False)


def _batches(sizes: Sizes) -> list[Any]:
    rows, padding = _rows(sizes)
    return [dict(padding(list(batch))) for batch in itertools.batched(rows, sizes.batch)]


class _Lit(lightning.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any) -> Any:
        loss = self.model(**batch).loss
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("held_out", self.model(**batch).loss)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def _lightning(sizes: Sizes) -> Job:
    model, batches = _model(sizes), _batches(sizes)
    model.gradient_checkpointing_enable()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    def run() -> float:
        parts: Any = batches[: sizes.steps], batches[:2]
        training, held_out = (torch.utils.data.DataLoader(part, None) for part in parts)
        trainer.fit(_Lit(model), training, held_out)
        return float(trainer.callback_metrics["held_out"])

    return Job(trainer, model, run)


def _mixture_of_experts(sizes: Sizes) -> Job:
    """A loop of one's own. The model loops over its experts, on rows that depend on the data."""
    dense = pretrained(sizes.model)[0]
    shared = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    settings: dict[str, Any] = {name: getattr(dense, name) for name in shared} | {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": dense.intermediate_size // 2,
        "experts_implementation": "eager",
    }
    model = _model(sizes, config=hf.Qwen3MoeConfig(**settings))
    model.gradient_checkpointing_enable()
    model, batches = _with_lora(model), _batches(sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def run() -> float:
        for batch in batches[: sizes.steps]:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return sum(float(model.eval()(**batch).loss) for batch in batches[:2]) / 2

    return Job(model, model, run)


JOBS: dict[str, Callable[[Sizes], Job]] = {
    "lora-float32": functools.partial(_trainer, True, torch.float32),
    "lora-bfloat16": functools.partial(_trainer, True, torch.bfloat16),
    "whole-float32": functools.partial(_trainer, False, torch.float32),
    "whole-bfloat16": functools.partial(_trainer, False, torch.bfloat16),
    "sft": _sft,
    "dpo": _dpo,
    "grpo": _grpo,
    "lightning": _lightning,
    "experts": _mixture_of_experts,
}
