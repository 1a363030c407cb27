// Passes over a matrix with a column for each channel.
#pragma once

#include <array>

#include "call.h"

namespace singax {

// The rows, cut by the shape alone into one chunk for each task.
struct Chunks {
  Int rows, channels, step, count;

  explicit Chunks(const Array& x)
      : rows(x.rows()),
        channels(x.channels()),
        step(std::clamp<Int>(round_up(16384 / channels, 8), 64, 1024)),
        count(ceil_div(rows, step)) {}

  Int size(Int chunk) const { return std::min(step, rows - chunk * step); }

  // Calls body(channel, lanes, begin, end) for each vector of channels in each band of rows, with
  // offsets that advance by `channels`. A band is tall enough to pay for loading what is known
  // about a channel, and short enough for memory to be read almost in order.
  template <typename Body>
  INLINE void each_band(Int chunk, Body body) const {
    const Int band = 8 * channels, last = (chunk * step + size(chunk)) * channels;
    for (Int begin = chunk * step * channels; begin < last; begin += band)
      each_vector(channels, [&](Int c, int lanes) INLINE {
        body(c, lanes, begin + c, std::min(last, begin + band));
      });
  }
};

// For each chunk, `Count` sums over its rows for each channel.
template <int Count>
class ColumnSums {
 public:
  // prepare(chunk, channel, lanes) returns a function from an offset to the `Count` terms there.
  template <typename Prepare>
  ColumnSums(Team& team, const Chunks& chunks, Prepare prepare)
      : chunks_(chunks),
        row_(round_up(chunks.channels, kLanes)),
        sums_(Count * row_, chunks.count) {
    team.run(chunks.count, [&, prepare](Int chunk, int) {
      float* const sums = sums_.data(chunk);
      const Int channels = chunks.channels, row = row_;
      std::fill_n(sums, Count * row, 0.0f);
      chunks.each_band(chunk, [&](Int c, int lanes, Int begin, Int end) INLINE {
        const auto terms_at = prepare(chunk, c, lanes);
        Vec sum[Count] = {};
        for (Int at = begin; at < end; at += channels) {
          const std::array<Vec, Count> terms = terms_at(at);
          UNROLL for (int i = 0; i < Count; ++i) sum[i] += terms[i];
        }
        UNROLL for (int i = 0; i < Count; ++i)
          store(sums + i * row + c, load(sums + i * row + c) + sum[i]);
      });
    });
  }

  const float* of(Int chunk, int which) const { return sums_.data(chunk) + which * row_; }

  // Over all chunks, in order.
  std::vector<double> total(int which) const {
    std::vector<double> total(chunks_.channels);
    for (Int chunk = 0; chunk < chunks_.count; ++chunk)
      for (Int c = 0; c < chunks_.channels; ++c) total[c] += of(chunk, which)[c];
    return total;
  }

 private:
  Chunks chunks_;
  Int row_;
  Scratch sums_;
};

}  // namespace singax
