data:
  train:
    type: csv
    path: /srv/format-3/pairs/data.csv
    label:
    - mood
    drop: []
    categorical: []
    missing: error
    unlabelled: error
    unseen: error
    standardise:
    - x
    text:
    - title
    - review
    tokenizer: /srv/format-3/pairs/model
    length: 10
    header: true
  transforms: []
  roles: {}
net:
- {name: pretrained/tokens, type: embed, vocab: 29, units: 12, bias: false, from: [pretrained/input], frozen: true}
- {name: pretrained/types, type: embed, vocab: 3, units: 12, bias: false, from: [token_type_ids], frozen: true}
- {name: pretrained/add, type: add, from: [pretrained/tokens, pretrained/types], frozen: true}
- {name: pretrained/positions, type: position_embed, max_length: 12, mode: learned, offset: 0, frozen: true}
- {name: pretrained/norm, type: layer_norm, eps: 0.01, scale: true, bias: true, frozen: true}
- {name: pretrained/dropout, type: dropout, rate: 0.1, frozen: true}
- {name: pretrained/layers/0/attention, type: attention, heads: 3, causal: false, bias: true, rotary: false, dropout: 0.1, frozen: true, lora: {rank: 2, alpha: 2.0, dropout: 0.0}}
- {name: pretrained/layers/0/attended, type: dropout, rate: 0.1, frozen: true}
- {name: pretrained/layers/0/add, type: add, from: [pretrained/layers/0/attended, pretrained/layers/0/input], frozen: true}
- {name: pretrained/layers/0/attention_norm, type: layer_norm, eps: 0.01, scale: true, bias: true, frozen: true}
- {name: pretrained/layers/0/up, type: dense, units: 10, bias: true, frozen: true, lora: {rank: 2, alpha: 2.0, dropout: 0.0}}
- {name: pretrained/layers/0/gelu, type: gelu, approximate: false, frozen: true}
- {name: pretrained/layers/0/down, type: dense, units: 12, bias: true, frozen: true, lora: {rank: 2, alpha: 2.0, dropout: 0.0}}
- {name: pretrained/layers/0/fed, type: dropout, rate: 0.1, frozen: true}
- {name: pretrained/layers/0/add_2, type: add, from: [pretrained/layers/0/fed, pretrained/layers/0/attention_norm], frozen: true}
- {name: pretrained/layers/0/mlp_norm, type: layer_norm, eps: 0.01, scale: true, bias: true, frozen: true}
- {name: pretrained/layers/1/attention, type: attention, heads: 3, causal: false, bias: true, rotary: false, dropout: 0.1, frozen: true, lora: {rank: 2, alpha: 2.0, dropout: 0.0}}
- {name: pretrained/layers/1/attended, type: dropout, rate: 0.1, frozen: true}
- {name: pretrained/layers/1/add, type: add, from: [pretrained/layers/1/attended, pretrained/layers/1/input], frozen: true}
- {name: pretrained/layers/1/attention_norm, type: layer_norm, eps: 0.01, scale: true, bias: true, frozen: true}
- {name: pretrained/layers/1/up, type: dense, units: 10, bias: true, frozen: true, lora: {rank: 2, alpha: 2.0, dropout: 0.0}}
- {name: pretrained/layers/1/gelu, type: gelu, approximate: false, frozen: true}
- {name: pretrained/layers/1/down, type: dense, units: 12, bias: true, frozen: true, lora: {rank: 2, alpha: 2.0, dropout: 0.0}}
- {name: pretrained/layers/1/fed, type: dropout, rate: 0.1, frozen: true}
- {name: pretrained/layers/1/add_2, type: add, from: [pretrained/layers/1/fed, pretrained/layers/1/attention_norm], frozen: true}
- {name: pretrained/layers/1/mlp_norm, type: layer_norm, eps: 0.01, scale: true, bias: true, frozen: true}
- {name: pretrained/sentence_embedding, type: global_avg_pool, keep_dims: false, from: [pretrained/layers], frozen: true}
- {name: logits, type: dense, units: 3, bias: true}
- {name: softmax_loss, type: softmax_loss, weight: 1.0, average_over: counted, scale: 1.0, label_smoothing: 0.0}
updater:
  type: sgd
  lr: 0.1
  schedule:
    type: cosine
    warmup: 30%
    final_lr: 0.0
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
      pretrained: /srv/format-3/pairs/model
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
      model: /srv/format-3/pairs/model
      given: model
      head: sentence
      files:
        config.json: '{"architectures": ["BertModel"], "vocab_size": 29, "model_type": "bert", "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 12, "type_vocab_size": 3, "layer_norm_eps": 0.01}'
        modules.json: '[{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}, {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}, {"idx": 2, "name": "2", "path": "2_Normalize", "type": "sentence_transformers.models.Normalize"}]'
        sentence_bert_config.json: '{"max_seq_length": 10}'
        1_Pooling/config.json: '{"word_embedding_dimension": 12, "pooling_mode_mean_tokens": true}'
