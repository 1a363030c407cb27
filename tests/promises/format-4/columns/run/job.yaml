data:
  train:
    type: csv
    path: /srv/format-4/columns/data.csv
    label:
    - kind
    drop: []
    columns:
      kind:
        type: category
        min_count: null
        max: 100000
      paid:
        type: number
        unreadable: error
        scale: null
        decimal: null
      member:
        type: boolean
        unreadable: error
      size:
        type: category
        min_count: null
        max: 100000
      zip:
        type: category
        min_count: null
        max: 100000
      day:
        type: date
        unreadable: error
        order: null
      at:
        type: time
        unreadable: error
      note:
        type: text
        min_count: 2
        max: 50000
        length: null
    unlabelled: error
    header: true
  validation:
    fraction: 0.25
  transforms: []
  roles: {}
net:
- {name: piecewise_embed, type: piecewise_embed, units: 1, bins: 4, from: [x]}
- {name: a, type: flatten}
- {name: embed, type: embed, vocab: 10, units: 2, bias: false, from: [categories]}
- {name: b, type: flatten}
- {name: embed_2, type: embed, vocab: 5, units: 2, padding: -1, bias: false, from: [words]}
- {name: c, type: reduction, operation: sum, axis: 1, keep_dims: false}
- {name: concat, type: concat, axis: -1, from: [x, flags, a, b, c]}
- {name: logits, type: dense, units: 2, bias: true}
- {name: softmax_loss, type: softmax_loss, weight: 1.0, average_over: counted, scale: 1.0, label_smoothing: 0.0}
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
predict:
  calibrate: true
  threshold: f1
