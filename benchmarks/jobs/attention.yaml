# One causal attention layer, to measure how its memory grows with the length of the sequence.
name: attention
data:
  train: {type: random, shape: [1024], vocab: 16, classes: 16}
net:
  - {name: embed, type: embed, vocab: 16, units: 256}
  - {name: attention, type: attention, heads: 4, causal: true}
  - {name: logits, type: dense, units: 16}
  - {name: loss, type: softmax_loss}
updater: {type: adamw, lr: 3e-4}
train: {epochs: 1, batch_size: 2}
