name: model
data:
  train: {type: declared, fields: {input_ids: [12], attention_mask: [12], y: [12]}, tokens: documents, tokenizer: tokenizer}
blocks:
  llama_block:
  - {name: attention_norm, type: rms_norm, eps: 0.01}
  - {name: attention, type: attention, heads: 3, kv_heads: 1, head_units: 6, causal: true, rotary: 50.0, bias: false}
  - {name: mixed, type: add, from: [attention, input]}
  - {name: mlp_norm, type: rms_norm, eps: 0.01}
  - {name: gate, type: dense, units: 10, bias: false}
  - {name: gated, type: silu}
  - {name: up, type: dense, units: 10, bias: false, from: mlp_norm}
  - {type: eltwise, operation: product, from: [gated, up]}
  - {name: down, type: dense, units: 12, bias: false}
  - {type: add, from: [down, mixed]}
net:
- {name: tokens, type: embed, from: input_ids, vocab: 29, units: 12}
- {name: layers, type: llama_block, repeat: 2}
- {name: norm, type: rms_norm, eps: 0.01}
- {name: logits, type: dense, units: 29, bias: false}
- {name: loss, type: softmax_loss}
- {type: perplexity}
updater:
  type: adamw
  lr: 5.0e-05
  weight_decay: 0.0
  clip_norm: 1.0
train:
  epochs: 3
  batch_size: 8
  init_from: weights.safetensors
origin:
  format: transformers
  models: {.: {model: /srv/format-3/chats/model, head: causal_lm, files: {config.json: '{"architectures": ["LlamaForCausalLM"], "vocab_size": 29, "model_type": "llama", "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 12, "pad_token_id": 1, "head_dim": 6, "num_key_value_heads": 1, "rope_theta": 50, "rms_norm_eps": 0.01}'}}}
