data:
  train:
    type: images
    resize: crop
    mask_threshold: 128
    path: /srv/format-4/masks/data/images
    masks: /srv/format-4/masks/data/masks
  transforms: []
  roles: {}
net:
- {name: logits, type: conv, filters: 2, kernel: 1, stride: 1, padding: 0, groups: 1, dilation: 1, bias: true}
- {name: dice_loss, type: dice_loss, weight: 1.0, smooth: 1.0}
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
