# Language modelling with distilgpt2. The benchmark writes the texts, and sets their path.
data:
  train: {type: jsonl, path: texts.jsonl, text: text, length: 128}
net:
  - {name: model, type: pretrained, model: distilbert/distilgpt2}
  - softmax_loss
updater: {type: adamw, lr: 5e-5, weight_decay: 0.01, clip_norm: 1}
train: {epochs: 1, batch_size: 8}
