data:
  train:
    type: csv
    path: /srv/format-4/photos/data.csv
    label:
    - tags
    drop: []
    columns:
      tags:
        type: labels
        separator: null
        min_count: 1
      photo:
        type: image
        size:
        - 4
        - 4
        channels: null
        resize: crop
        white: null
        root: null
    unlabelled: error
    header: true
  validation:
    fraction: 0.25
  transforms: []
  roles: {}
net:
- {name: flatten, type: flatten, from: [image]}
- {name: logits, type: dense, units: 3, bias: true}
- {name: sigmoid_loss, type: sigmoid_loss, weight: 1.0, average_over: counted, scale: 1.0, positive_weight: 1.0}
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
  batch_size: 4
  accumulate: 1
  seed: 0
  wrap_around: false
  algorithm:
    type: bp
  display_every: 3
  debug: false
  validate_every: 3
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
