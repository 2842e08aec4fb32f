"""Prints the first example of an export, as TRL's SFTTrainer has prepared it."""

import sys
import tempfile

from datasets import load_dataset
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

export, folder = sys.argv[1:]
tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_layer=1, n_head=1, n_embd=8))
with tempfile.TemporaryDirectory() as scratch:
    dataset = load_dataset("json", data_files=export, split="train", cache_dir=scratch)
    config = SFTConfig(scratch, use_cpu=True, bf16=False, max_length=None, report_to="none")
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    print(tokenizer.decode(trainer.train_dataset[0]["input_ids"]))
