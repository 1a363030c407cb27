# A GPT-2 with its published vocabulary, so that most of the work is in the output layer.
extends: gpt.yaml
name: gpt_vocab
data:
  train: {shape: [128], vocab: 50257, classes: 50257}
net:
  - {name: gpt, type: gpt, vocab: 50257, width: 256, heads: 4, hidden: 1024, depth: 2}
  - {name: loss, type: softmax_loss}
