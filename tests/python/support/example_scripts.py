"""Runs the scripts in examples/ inside the test's process."""

import runpy
import sys

import pytest
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from paths import ROOT


def example_runner(folder):
    """Returns a function that runs an example on a tiny GPT-2 and a text, saved in `folder`."""
    letters = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    hf.GPT2Tokenizer({letter: at for at, letter in enumerate(letters)}, []).save_pretrained(folder)
    config = hf.GPT2Config(vocab_size=len(letters), n_embd=32, n_layer=3, n_head=2, eos_token_id=0)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)
    text = folder / "text.txt"
    text.write_text("\n\n".join("to be or not " * count for count in (1, 2, 3, 4, 4, 7)))

    def run(name, *flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [name, *map(str, [text, "--model", folder, *flags])])
            return runpy.run_path(str(ROOT / "examples" / name))

    return run
