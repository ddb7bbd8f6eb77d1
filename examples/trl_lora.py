"""Trains a LoRA adapter with TRL's SFTTrainer. Two lines protect it, under plain `python` too.

python examples/trl_lora.py
outlast export outlast-runs/trl_lora adapter --format hf
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from outlast.trainer import protect

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--context", type=int, default=64)
options = parser.parse_args()

set_seed(0)
paragraphs = [each for text in topics.values() for each in text.split("\n\n") if len(each) > 200]
on_cpu = {"use_cpu": True, "bf16": False, "ddp_backend": "gloo" if "RANK" in os.environ else None}
trainer = SFTTrainer(
    "distilbert/distilgpt2",
    args=SFTConfig(
        output_dir="out",
        max_steps=options.steps,
        max_length=options.context,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        save_strategy="no",
        **({} if torch.cuda.is_available() else on_cpu),
    ),
    train_dataset=Dataset.from_dict({"text": paragraphs}),
    peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
)
protect(trainer, save_every=50)
trainer.train()
