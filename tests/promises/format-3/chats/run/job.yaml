data:
  train:
    type: jsonl
    path: /srv/format-3/chats/data.jsonl
    label: []
    drop: []
    categorical: []
    missing: error
    unlabelled: error
    unseen: error
    standardise:
    - x
    text: []
    tokenizer: /srv/format-3/chats/model
    length: 12
  transforms: []
  roles: {}
net:
- {name: pretrained/tokens, type: embed, vocab: 29, units: 12, bias: false, from: [pretrained/input], frozen: true}
- {name: pretrained/layers/0/attention_norm, type: rms_norm, eps: 0.01, scale: true, bias: false, frozen: true}
- {name: pretrained/layers/0/attention, type: attention, heads: 3, causal: true, head_units: 6, bias: false, kv_heads: 1, rotary: 50.0, dropout: 0.0, frozen: true}
- {name: pretrained/layers/0/mixed, type: add, from: [pretrained/layers/0/attention, pretrained/layers/0/input], frozen: true}
- {name: pretrained/layers/0/mlp_norm, type: rms_norm, eps: 0.01, scale: true, bias: false, frozen: true}
- {name: pretrained/layers/0/gate, type: dense, units: 10, bias: false, frozen: true}
- {name: pretrained/layers/0/gated, type: silu, frozen: true}
- {name: pretrained/layers/0/up, type: dense, units: 10, bias: false, from: [pretrained/layers/0/mlp_norm], frozen: true}
- {name: pretrained/layers/0/eltwise, type: eltwise, operation: product, from: [pretrained/layers/0/gated, pretrained/layers/0/up], frozen: true}
- {name: pretrained/layers/0/down, type: dense, units: 12, bias: false, frozen: true}
- {name: pretrained/layers/0/add, type: add, from: [pretrained/layers/0/down, pretrained/layers/0/mixed], frozen: true}
- {name: pretrained/layers/1/attention_norm, type: rms_norm, eps: 0.01, scale: true, bias: false, frozen: true}
- {name: pretrained/layers/1/attention, type: attention, heads: 3, causal: true, head_units: 6, bias: false, kv_heads: 1, rotary: 50.0, dropout: 0.0, frozen: true}
- {name: pretrained/layers/1/mixed, type: add, from: [pretrained/layers/1/attention, pretrained/layers/1/input], frozen: true}
- {name: pretrained/layers/1/mlp_norm, type: rms_norm, eps: 0.01, scale: true, bias: false, frozen: true}
- {name: pretrained/layers/1/gate, type: dense, units: 10, bias: false, frozen: true}
- {name: pretrained/layers/1/gated, type: silu, frozen: true}
- {name: pretrained/layers/1/up, type: dense, units: 10, bias: false, from: [pretrained/layers/1/mlp_norm], frozen: true}
- {name: pretrained/layers/1/eltwise, type: eltwise, operation: product, from: [pretrained/layers/1/gated, pretrained/layers/1/up], frozen: true}
- {name: pretrained/layers/1/down, type: dense, units: 12, bias: false, frozen: true}
- {name: pretrained/layers/1/add, type: add, from: [pretrained/layers/1/down, pretrained/layers/1/mixed], frozen: true}
- {name: pretrained/norm, type: rms_norm, eps: 0.01, scale: true, bias: false, frozen: true}
- {name: logits, type: dense, units: 29, bias: true}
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
      pretrained: /srv/format-3/chats/model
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
      model: /srv/format-3/chats/model
      given: model
      head: hidden
      files:
        config.json: '{"architectures": ["LlamaForCausalLM"], "vocab_size": 29, "model_type": "llama", "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 12, "pad_token_id": 1, "head_dim": 6, "num_key_value_heads": 1, "rope_theta": 50, "rms_norm_eps": 0.01}'
