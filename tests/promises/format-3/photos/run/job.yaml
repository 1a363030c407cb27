data:
  train:
    type: images
    size:
    - 10
    - 19
    channels: 3
    resize:
      shorter: 11
      filter: bicubic
      centre: floor
    path: /srv/format-3/photos/data
  transforms:
  - type: normalise
    mean:
    - 0.48145466
    - 0.4578275
    - 0.40821073
    std:
    - 0.26862954
    - 0.26130258
    - 0.27577711
  roles: {}
net:
- {name: pretrained/patches, type: conv, filters: 12, kernel: [3, 3], stride: [3, 3], padding: 0, groups: 1, dilation: 1, bias: true, from: [pretrained/input], frozen: true}
- {name: pretrained/patch_tokens, type: reshape, shape: [-1, 12], frozen: true}
- {name: pretrained/class_token, type: parameter, shape: [1, 12], frozen: true}
- {name: pretrained/joined, type: concat, axis: 1, from: [pretrained/class_token, pretrained/patch_tokens], frozen: true}
- {name: pretrained/positions, type: position_embed_2d, grid: [5, 5], from: [pretrained/joined, pretrained/patches], frozen: true}
- {name: pretrained/dropout, type: dropout, rate: 0.0, frozen: true}
- {name: pretrained/layers/0/attention_norm, type: layer_norm, eps: 1.0e-06, scale: true, bias: true, frozen: true}
- {name: pretrained/layers/0/attention, type: attention, heads: 3, causal: false, bias: true, output_bias: true, rotary: false, dropout: 0.0, frozen: true}
- {name: pretrained/layers/0/attention_scale, type: scale, axis: -1, bias: false, frozen: true}
- {name: pretrained/layers/0/attended, type: stochastic_depth, rate: 0.1, frozen: true}
- {name: pretrained/layers/0/mixed, type: add, from: [pretrained/layers/0/attended, pretrained/layers/0/input], frozen: true}
- {name: pretrained/layers/0/mlp_norm, type: layer_norm, eps: 1.0e-06, scale: true, bias: true, frozen: true}
- {name: pretrained/layers/0/glu_up, type: dense, units: 24, bias: true, frozen: true}
- {name: pretrained/layers/0/glu_gate, type: dense, units: 24, bias: true, from: [pretrained/layers/0/mlp_norm], frozen: true}
- {name: pretrained/layers/0/gated, type: silu, frozen: true}
- {name: pretrained/layers/0/eltwise, type: eltwise, operation: product, from: [pretrained/layers/0/gated, pretrained/layers/0/glu_up], frozen: true}
- {name: pretrained/layers/0/glu_down, type: dense, units: 12, bias: true, frozen: true}
- {name: pretrained/layers/0/mlp_scale, type: scale, axis: -1, bias: false, frozen: true}
- {name: pretrained/layers/0/fed, type: stochastic_depth, rate: 0.1, frozen: true}
- {name: pretrained/layers/0/add, type: add, from: [pretrained/layers/0/fed, pretrained/layers/0/mixed], frozen: true}
- {name: pretrained/layers/1/attention_norm, type: layer_norm, eps: 1.0e-06, scale: true, bias: true, frozen: true}
- {name: pretrained/layers/1/attention, type: attention, heads: 3, causal: false, bias: true, output_bias: true, rotary: false, dropout: 0.0, frozen: true}
- {name: pretrained/layers/1/attention_scale, type: scale, axis: -1, bias: false, frozen: true}
- {name: pretrained/layers/1/attended, type: stochastic_depth, rate: 0.1, frozen: true}
- {name: pretrained/layers/1/mixed, type: add, from: [pretrained/layers/1/attended, pretrained/layers/1/input], frozen: true}
- {name: pretrained/layers/1/mlp_norm, type: layer_norm, eps: 1.0e-06, scale: true, bias: true, frozen: true}
- {name: pretrained/layers/1/glu_up, type: dense, units: 24, bias: true, frozen: true}
- {name: pretrained/layers/1/glu_gate, type: dense, units: 24, bias: true, from: [pretrained/layers/1/mlp_norm], frozen: true}
- {name: pretrained/layers/1/gated, type: silu, frozen: true}
- {name: pretrained/layers/1/eltwise, type: eltwise, operation: product, from: [pretrained/layers/1/gated, pretrained/layers/1/glu_up], frozen: true}
- {name: pretrained/layers/1/glu_down, type: dense, units: 12, bias: true, frozen: true}
- {name: pretrained/layers/1/mlp_scale, type: scale, axis: -1, bias: false, frozen: true}
- {name: pretrained/layers/1/fed, type: stochastic_depth, rate: 0.1, frozen: true}
- {name: pretrained/layers/1/add, type: add, from: [pretrained/layers/1/fed, pretrained/layers/1/mixed], frozen: true}
- {name: pretrained/norm, type: layer_norm, eps: 1.0e-06, scale: true, bias: true, frozen: true}
- {name: pretrained/first_token, type: first, frozen: true}
- {name: pretrained/slice, type: slice, axis: 1, start: 1, step: 1, from: [pretrained/norm], frozen: true}
- {name: pretrained/mean_patch, type: global_avg_pool, keep_dims: false, frozen: true}
- {name: pretrained/concat, type: concat, axis: -1, from: [pretrained/first_token, pretrained/mean_patch], frozen: true}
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
  batch_size: 2
  accumulate: 1
  seed: 0
  wrap_around: false
  algorithm:
    type: bp
  init_from:
    models:
      pretrained: /srv/format-3/photos/model
    layout: singax
    reorder: true
    map: {}
    fresh: []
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
origin:
  format: transformers
  names: {}
  transposed: []
  params: {}
  models:
    pretrained:
      model: /srv/format-3/photos/model
      given: model
      head: pooled
      files:
        config.json: '{"model_type": "dinov2", "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 15, "patch_size": 3, "architectures": ["Dinov2ForImageClassification"], "id2label": {"0": "red", "1": "green", "2": "blue"}, "mlp_ratio": 3, "use_swiglu_ffn": true, "drop_path_rate": 0.1, "use_mask_token": false}'
        preprocessor_config.json: '{"image_processor_type": "BitImageProcessor", "size": 11, "crop_size": {"height": 10, "width": 19}}'
