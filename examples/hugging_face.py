"""Fine-tunes distilgpt2 on Python's own documentation. The script has nothing of Outlast in it.

outlast run --protect --nproc-per-node 2 examples/hugging_face.py
outlast export outlast-runs/hugging_face tuned --format hf
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--layers", type=int, default=6, help="fewer make a quick trial")
options = parser.parse_args()

name = "distilbert/distilgpt2"
model = AutoModelForCausalLM.from_pretrained(name, n_layer=options.layers)
tokens = AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), return_tensors="pt", verbose=False)
rows = [{"input_ids": row, "labels": row} for row in tokens.input_ids[0].split(options.context)[:-1]]

on_cpu = {} if torch.cuda.is_available() else {"use_cpu": True, "ddp_backend": "gloo"}
arguments = TrainingArguments(
    output_dir="out",
    max_steps=options.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=10,
    save_strategy="no",
    **on_cpu,
)
Trainer(model, arguments, train_dataset=rows).train()
