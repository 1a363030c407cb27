vars: {width: 2}
data:
  train:
    type: text
    path: data.txt
    length: 4
    windows: random
    tokenizer: {type: bpe, vocab: 262}
net:
- {type: embed, vocab: $data.vocab, units: $width}
- {name: hidden, type: dense, units: '${2 * width}'}
- stochastic_depth
- {type: dense, units: 1}
- {name: logits, type: dense, units: $data.vocab}
- softmax_loss
params:
- match: hidden
  ndim: 2
  updater: {type: muon, lr: 0.02}
updater: {type: sgd, lr: 0.1, momentum: 0.9}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
