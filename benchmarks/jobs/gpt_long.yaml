# A GPT-2 at its published context of 1,024 tokens.
extends: gpt.yaml
name: gpt_long
data:
  train: {shape: [1024]}
net:
  - {name: gpt, type: gpt, vocab: 256, width: 256, heads: 4, hidden: 1024, depth: 3}
  - {name: loss, type: softmax_loss}
train: {batch_size: 2}
