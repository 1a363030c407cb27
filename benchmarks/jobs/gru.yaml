# A language model on bytes, with two GRUs.
name: gru
data:
  train: {type: random, shape: [64], vocab: 256, classes: 256}
net:
  - {name: embed, type: embed, vocab: 256, units: 128}
  - {name: gru1, type: gru, units: 384}
  - {name: gru2, type: gru, units: 384}
  - {name: logits, type: dense, units: 256}
  - {name: loss, type: softmax_loss}
updater: {type: adamw, lr: 1e-3, weight_decay: 0.01, clip_norm: 1}
train: {epochs: 1, batch_size: 32}
