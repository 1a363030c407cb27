data:
  train:
    type: text
    path: /srv/format-3/windows/data.txt
    unit: character
    tokenizer:
      type: bpe
      vocab: 262
    length: 4
    windows: random
    unseen: unknown
  transforms: []
  roles: {}
net:
- {name: embed, type: embed, vocab: 262, units: 2, bias: false}
- {name: hidden, type: dense, units: 4, bias: true}
- {name: stochastic_depth, type: stochastic_depth, rate: 0.1}
- {name: dense, type: dense, units: 1, bias: true}
- {name: logits, type: dense, units: 262, bias: true}
- {name: softmax_loss, type: softmax_loss, weight: 1.0, average_over: counted, scale: 1.0, label_smoothing: 0.0}
params:
- {match: [hidden], ndim: [2], updater: {type: muon, lr: 0.02, weight_decay: 0.0, l1_decay: 0.0, momentum: 0.95, nesterov: true, ns_steps: 5, adam_lr: 0.001}}
updater:
  type: sgd
  lr: 0.1
  schedule:
    type: constant
    warmup: 0
  weight_decay: 0.0
  l1_decay: 0.0
  momentum: 0.9
  nesterov: false
  momentum_rule: optax
train:
  steps: 6
  batch_size: 2
  accumulate: 1
  seed: 0
  wrap_around: false
  algorithm:
    type: bp
  display_every: 3
  debug: false
  checkpoint_minutes: 10.0
  keep_checkpoints: 3
  kernels: reference
  precision: f32
  deterministic: false
  data_on_device: auto
  steps_per_dispatch: auto
cluster:
  worker_groups: 1
  server_groups: 1
  device: auto
  shard_state: false
  join_timeout: 300
  heartbeat_timeout: 60
  restarts: 3
