# A small decoder-only transformer language model, on the same text as char_lstm.yaml.
extends: char_lstm.yaml
name: transformer
blocks:
  layer:
    args: [width, hidden]
    layers:
      - layer_norm
      - {name: attention, type: attention, heads: 4, causal: true}
      - {name: mixed, type: add, from: [attention, input]}
      - layer_norm
      - {name: up, type: dense, units: $hidden}
      - gelu
      - {name: down, type: dense, units: $width}
      - {type: add, from: [down, mixed]}
net:
  - {name: embed, type: embed, vocab: 96, units: 64}
  - position_embed
  - {name: layers, type: layer, width: 64, hidden: 256, repeat: 2}
  - layer_norm
  - {name: logits, type: dense, units: 96}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: perplexity, type: perplexity, from: [logits, y]}
updater: {type: adamw, lr: 1e-2, weight_decay: 0.05, clip_norm: 1, schedule: {type: cosine, warmup: 100}}
train: {algorithm: bp, epochs: 8}
