# A character-level LSTM language model, trained by truncated BPTT. Run `scripts/example-data` first.
#   singax generate RUN --prompt "A function"
name: char_lstm
data:
  train: {type: text, path: ../data/python-reference.txt, length: 64, vocab: 96}
  test: 0.1  # holds out the last tenth of the text
net:
  - {name: embed, type: embed, vocab: 96, units: 48}
  - {name: lstm, type: lstm, units: 256}
  - {name: logits, type: dense, units: 96}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: perplexity, type: perplexity, from: [logits, y]}
updater: {type: adam, lr: 5e-3, clip_norm: 1, schedule: cosine}
train: {algorithm: bptt, epochs: 6, batch_size: 32}
