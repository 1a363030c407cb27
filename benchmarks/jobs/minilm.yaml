# Text classification with MiniLM. The benchmark writes the texts, and sets their path.
data:
  train: {type: jsonl, path: texts.jsonl, text: text, label: label, length: 128}
net:
  - {name: model, type: pretrained, model: sentence-transformers/all-MiniLM-L6-v2, output: pooled}
  - {name: logits, type: dense, units: $data.classes}
  - softmax_loss
updater: {type: adamw, lr: 5e-5, weight_decay: 0.01, clip_norm: 1}
train: {epochs: 1, batch_size: 32}
