"""A model from the Hugging Face hub is fine-tuned on the best device, and handed back to PyTorch.

It learns which of three modules a line of Python's documentation comes from.
"""

import inspect
import math
import os
import threading

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gradloom as gl
from gradloom import optim

NAME, TOPICS = "sentence-transformers/all-MiniLM-L6-v2", [math, os, threading]

gl.seed(0)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
module = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(TOPICS))

lines, labels = [], []
for label, topic in enumerate(TOPICS):
    documented = [x for _, x in inspect.getmembers(topic, callable) if inspect.getdoc(x)]
    own = sorted({inspect.getdoc(x).splitlines()[0] for x in documented})[:48]
    lines, labels = lines + own, labels + [label] * len(own)
data = tokenizer(lines, padding=True, truncation=True, max_length=16, return_tensors="pt")
data["labels"] = torch.tensor(labels)
is_held_out = torch.arange(len(lines)) % 4 == 0
train = {name: values[~is_held_out] for name, values in data.items()}
test = {name: values[is_held_out] for name, values in data.items()}

model = gl.import_torch(module, train)
optimizer = optim.AdamW(model.parameters(), lr=2e-4)
gl.fit(model, train, optimizer=optimizer, epochs=5, batch_size=16, precision="mixed")

module.load_state_dict(model.state_dict())
accuracy = (module(**test).logits.argmax(-1) == test["labels"]).float().mean().item()
print(f"PyTorch's test accuracy with the new weights is {accuracy:.0%}.")
