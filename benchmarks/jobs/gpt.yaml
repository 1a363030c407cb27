# A small GPT-2 on bytes: pre-norm blocks, residual dropout, and an output layer tied to the embedding.
name: gpt
data:
  train: {type: random, shape: [256], vocab: 256, classes: 256}
blocks:
  block:
    args: [width, heads, hidden]
    layers:
      - layer_norm
      - {name: attention, type: attention, heads: $heads, causal: true}
      - {name: attended, type: dropout, rate: 0.1}
      - {name: mixed, type: add, from: [attended, input]}
      - layer_norm
      - {name: up, type: dense, units: $hidden}
      - {type: gelu, approximate: true}
      - {name: down, type: dense, units: $width}
      - {name: fed, type: dropout, rate: 0.1}
      - {type: add, from: [fed, mixed]}
  gpt:
    args: [vocab, width, heads, hidden, depth]
    layers:
      - {name: embed, type: embed, vocab: $vocab, units: $width, params: {weight: {init: {type: gaussian, std: 0.02}}}}
      - {type: position_embed, params: {weight: {init: {type: gaussian, std: 0.02}}}}
      - {type: dropout, rate: 0.1}
      - {name: blocks, type: block, width: $width, heads: $heads, hidden: $hidden, repeat: $depth}
      - layer_norm
      - {name: logits, type: dense, units: $vocab, bias: false, params: {weight: {share: embed.weight, transpose: true}}}
net:
  - {name: gpt, type: gpt, vocab: 256, width: 384, heads: 6, hidden: 1536, depth: 4}
  - {name: loss, type: softmax_loss}
updater: {type: adamw, lr: 3e-4, beta2: 0.95, weight_decay: 0.1, clip_norm: 1}
train: {epochs: 1, batch_size: 4}
