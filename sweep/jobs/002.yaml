name: flowers
data:
  train:
    type: csv
    path: /srv/flowers/flowers.csv
    label:
    - species
    drop: []
    categorical: []
    missing: error
    unlabelled: error
    unseen: error
    standardise:
    - x
    header: true
  validation:
    fraction: 0.25
  transforms: []
net:
- {name: hidden, type: dense, units: 4, bias: true}
- {name: batch_norm, type: batch_norm, momentum: 0.9, eps: 1.0e-05, scale: true, bias: true, debias: false, batch_statistics: false}
- {name: tanh, type: tanh}
- {name: dropout, type: dropout, rate: 0.25}
- {name: logits, type: dense, units: 3, bias: true}
- {name: loss, type: softmax_loss, weight: 1.0, average_over: counted, scale: 1.0, label_smoothing: 0.0, from: [logits, y]}
- {name: accuracy, type: accuracy, threshold: 0.0, top_k: 1, ties: first, from: [logits, y]}
updater:
  type: sgd
  lr: 0.01
  schedule:
    type: cosine
    warmup: 0
    final_lr: 0.0
  weight_decay: 0.0
  l1_decay: 0.0
  average: 0.5
  momentum: 0.9
  nesterov: false
  momentum_rule: optax
train:
  steps: 12
  batch_size: 4
  accumulate: 1
  seed: 0
  wrap_around: false
  algorithm:
    type: bp
  display_every: 4
  debug: false
  validate_every: 6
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
