// What attention's two passes share: their operands, and how rows are staged in scratch memory.
//
// Masked keys are left out as the keys are staged, and those that remain are numbered from 0. Every
// query then sees a first part of them, whether padding or a causal mask is the reason. With
// `skip`, the queries at those positions are left out likewise, and give zeros.
#pragma once

#include "core/block.h"

namespace singax {

// One head of one example: a row for each position.
struct Rows {
  float* data;
  Int step;

  float* operator[](Int row) const { return data + row * step; }
};

// An array [batch, length, heads * size], or that many columns of a wider one.
struct Heads {
  float* data;
  Int length, step, size;

  Rows operator()(Int example, Int head) const {
    return {data + example * length * step + head * size, step};
  }
};

// The queries, keys and values, or their gradients: three arrays, or side by side in the first.
struct Projections {
  Heads queries, keys, values;

  Projections(const Array* arrays, Int heads, Int kv_heads) {
    const bool joined = !arrays[1].data;
    const Int size = arrays[0].channels() / (joined ? heads + 2 * kv_heads : heads);
    const auto view = [&](int index, Int heads_before) {
      const Array& array = arrays[joined ? 0 : index];
      float* const data = array.data + (joined ? heads_before * size : 0);
      return Heads{data, array.shape[1], array.channels(), size};
    };
    queries = view(0, 0), keys = view(1, heads), values = view(2, heads + kv_heads);
  }
};

// Made from a call whose operands start (queries, keys, values, mask, rotation, seeds).
class Attention {
 public:
  const Int batch, heads, kv_heads, group;
  const Projections in;
  const Int size, length;  // Of a head, and of the queries.
  const Int pitch;         // Between staged rows.
  const bool causal, skip;
  const float scale, boost;  // Of the scores, and of the probabilities that dropout keeps.

  explicit Attention(const Call& call)
      : batch(call.inputs[0].shape[0]),
        heads(call.integer("heads")),
        kv_heads(call.integer("kv_heads")),
        group(heads / kv_heads),
        in(call.inputs.data(), heads, kv_heads),
        size(in.queries.size),
        length(in.queries.length),
        pitch(staggered(size)),
        causal(call.integer("causal")),
        skip(call.integer("skip")),
        scale(1 / __builtin_sqrt(size)),
        boost(1 / (1 - call.real("dropout"))),
        mask_(reinterpret_cast<const bool*>(call.inputs[3].data)),
        rotation_(call.inputs[4].data),
        seeds_(reinterpret_cast<const std::uint32_t*>(call.inputs[5].data)),
        threshold_(call.real("dropout") * 0x1p32),
        counts_(batch * in.keys.length),
        positions_(counts_.size()) {
    for (Int first = 0; first < batch * in.keys.length; first += in.keys.length)
      for (int t = 0, count = 0; t < in.keys.length; ++t) {
        if (!mask_ || mask_[first + t]) positions_[first + count++] = t;
        counts_[first + t] = count;
      }
  }

  // The numbers of keys and queries that are not left out, and where each lies in its sequence.
  Int keys(Int example) const { return count(example, in.keys.length - 1); }
  Int queries(Int example) const { return skip ? keys(example) : length; }
  Int key_position(Int example, Int key) const {
    return positions_[example * in.keys.length + key];
  }
  Int query_position(Int example, Int query) const {
    return skip ? key_position(example, query) : query;
  }

  // The number of keys that a query sees.
  Int seen(Int example, Int query) const {
    return causal ? count(example, query_position(example, query)) : keys(example);
  }

  // The cosines and sines that turn a key or a query, or null.
  const float* key_turn(Int key) const { return rotation_ ? rotation_ + key * size : nullptr; }
  const float* query_turn(Int example, Int query) const {
    if (!rotation_) return nullptr;
    return key_turn(std::max<Int>(count(example, query_position(example, query)) - 1, 0));
  }

  void clear_masked(Rows rows, Int example) const {
    for (Int t = 0; mask_ && t < in.keys.length; ++t)
      if (!mask_[example * in.keys.length + t]) std::fill_n(rows[t], size, 0.f);
  }

  // to = factor * from, turned forwards or, with a `direction` of -1, backwards.
  INLINE void copy(const float* from, float* to, float factor = 1, const float* turn = nullptr,
                   float direction = 1) const {
    if (!turn)
      return each_vector(size, [=](Int j, int lanes) INLINE {
        store(to + j, load(from + j, lanes) * factor, lanes);
      });
    const Int half = size / 2;
    each_vector(half, [=](Int j, int lanes) INLINE {
      const Vec a = load(from + j, lanes) * factor, b = load(from + half + j, lanes) * factor;
      const Vec cos = load(turn + j, lanes), sin = load(turn + half + j, lanes) * direction;
      store(to + j, a * cos - b * sin, lanes);
      store(to + half + j, b * cos + a * sin, lanes);
    });
  }

  // Starts to fetch a head's row. They lie too far apart for a processor to foresee.
  INLINE void request(Rows rows, Int row) const {
    for (Int j = 0; j < size + 15; j += 16)
      prefetch(rows.data, row * rows.step + std::min(j, size - 1));
  }

  // Stages `count` keys or values from number `first` on, and zeros up to a whole vector of them.
  void stage_keys(Rows from, Int example, Int first, Int count, bool turned, float* to) const {
    for (Int j = 0; j < count; ++j) {
      const Int t = key_position(example, first + j);
      request(from, t + kAhead);
      copy(from[t], to + j * pitch, 1, turned ? key_turn(first + j) : nullptr);
    }
    std::fill(to + count * pitch, to + round_up(count, kLanes) * pitch, 0.f);
  }

  // Stages `count` queries, with the scores' scale.
  void stage_queries(Rows from, Int example, Int first, Int count, float* to) const {
    for (Int i = first; i < first + count; ++i, to += pitch) {
      const Int t = query_position(example, i);
      request(from, t + kAhead);
      copy(from[t], to, scale, query_turn(example, i));
    }
  }

  // The dropout mask of one query. `_drop` in operations/attention/ has the rule.
  struct Dropout {
    std::uint32_t seed, threshold;

    explicit operator bool() const { return threshold; }
    INLINE Vec operator()(Vec x, Ints keys) const {
      Words bits = seed + Words(keys) * 0x9E3779B9u;
      bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
      return (bits ^ bits >> 13) * 0xC2B2AE35u >= threshold ? x : Vec{};
    }
  };

  Dropout dropout(Int example, Int query, Int head) const {
    if (!seeds_) return {};
    return {seeds_[(example * length + query_position(example, query)) * heads + head], threshold_};
  }

  static constexpr Int kAhead = 8;

 private:
  Int count(Int example, Int t) const { return counts_[example * in.keys.length + t]; }

  const bool* const mask_;
  const float* const rotation_;
  const std::uint32_t* const seeds_;
  const std::uint32_t threshold_;
  std::vector<int> counts_, positions_;
};

}  // namespace singax
