# The benchmark's two-layer LSTM, on random tokens. For an LSTM on real text, see char_lstm.yaml.
name: lstm
data:
  train: {type: random, shape: [64], vocab: 100, classes: 100}
net:
  - {name: embed, type: embed, vocab: 100, units: 64}
  - {name: lstm1, type: lstm, units: 256}
  - {name: lstm2, type: lstm, units: 256}
  - {name: logits, type: dense, units: 100}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.1, momentum: 0.9}
train: {epochs: 1, batch_size: 32}
