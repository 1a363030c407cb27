data:
  train:
    type: text
    path: /srv/rules/words/data.txt
    unit: word
    length: 4
    unseen: unknown
  transforms: []
  roles: {}
net:
- {name: embed, type: embed, vocab: 12, units: 2, bias: false}
- {name: logits, type: dense, units: 12, bias: true}
- {name: loss, type: softmax_loss, weight: 1.0, average_over: counted, scale: 1.0, label_smoothing: 0.0, from: [logits, y]}
updater:
  type: sgd
  lr: 0.1
  schedule:
    type: constant
    warmup: 0
  weight_decay: 0.0
  l1_decay: 0.0
  momentum: 0.0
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
