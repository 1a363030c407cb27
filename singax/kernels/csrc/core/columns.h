// Passes over a matrix with a column for each channel.
#pragma once

#include <array>
#include <atomic>

#include "call.h"

namespace singax {

// The rows, cut by the shape alone into one chunk for each task.
struct Chunks {
  static constexpr Int kBand = 4;
  Int rows, channels, step, count;

  // Chunks are of equal height, and even in number, so that threads finish together.
  Chunks(Int rows, Int channels) : rows(rows), channels(channels) {
    const Int tallest = std::clamp<Int>(16384 / channels, 64, 1024);
    const Int parts = rows <= tallest ? 1 : round_up(ceil_div(rows, tallest), 2);
    step = round_up(ceil_div(rows, parts), kBand);
    count = ceil_div(rows, step);
  }

  explicit Chunks(const Array& x) : Chunks(x.rows(), x.channels()) {}

  static Chunks of_example(const Array& x) { return {x.rows() / x.shape[0], x.channels()}; }

  Int size(Int chunk) const { return std::min(step, rows - chunk * step); }

  // How far `stream` should look: into the next band at least, as this one is being read already.
  Int ahead() const { return std::max<Int>(1024, kBand * channels); }

  // Calls body(channel, lanes, begin, end) for each vector of channels in each band of rows, with
  // offsets that advance by `channels`. A band is tall enough to pay for loading what is known
  // about a channel, and short enough for memory to be read almost in order.
  template <typename Body>
  INLINE void each_band(Int chunk, Body body) const {
    const Int band = kBand * channels, last = (chunk * step + size(chunk)) * channels;
    for (Int begin = chunk * step * channels; begin < last; begin += band)
      each_vector(channels, [&](Int c, int lanes) INLINE {
        body(c, lanes, begin + c, std::min(last, begin + band));
      });
  }
};

// Where an example starts, or null if the array is absent.
inline float* example(const Array& x, Int index) {
  return x.data ? x.data + index * (x.size / x.shape[0]) : nullptr;
}

// Calls body(team, index) for examples that each have these chunks. An example stays in the cache of
// one thread, unless it is large and the threads finish much sooner by sharing one at a time.
template <typename Body>
void each_example(Team& team, Int count, const Chunks& chunks, const Body& body) {
  const Int floats = chunks.rows * chunks.channels;
  const Int apart = ceil_div(count, team.size()) * chunks.count;
  const Int together = count * ceil_div(chunks.count, team.size());
  if (floats > 32768 && 4 * apart > 5 * together) {
    for (Int index = 0; index < count; ++index) body(team, index);
    return;
  }
  std::atomic<bool> out_of_memory{false};
  team.split(count, floats, [&](Int begin, Int end) {
    Team alone;
    try {
      for (Int index = begin; index < end; ++index) body(alone, index);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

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
    team.run(chunks.count, [&, prepare](Int task, int) {
      // Backwards: the end of an array that was just written is still in cache, and the pass after
      // this one will find the start there.
      const Int chunk = chunks.count - 1 - task;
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
