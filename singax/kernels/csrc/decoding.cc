// The kernels of token-by-token generation, whose speed is that of reading the weights and the
// key-value cache from memory. Both are read once, where they lie.
#include <cmath>
#include <limits>

#include "core/block.h"

namespace singax {
namespace {

// The parts of a matrix that a thread reads side by side, and the floats of it in one task. A few
// long streams come from memory half as fast again as one, and software prefetching only slows them.
constexpr Int kStreams = 4, kTaskFloats = 1 << 16;

// Calls body(first, gap, count) for `count` rows that lie `gap` rows apart, until all are done.
// `count` is an integral_constant, so that loops over it unroll.
template <typename Body>
INLINE inline void each_band(Range rows, Body body) {
  const Int gap = rows.count / kStreams;
  for (Int row = 0; row < gap; ++row)
    body(rows.first + row, gap, std::integral_constant<int, kStreams>{});
  for (Int row = gap * kStreams; row < rows.count; ++row)
    body(rows.first + row, 0, std::integral_constant<int, 1>{});
}

// y = w x, where w is [units, depth].
void dot_with_rows(Team& team, const float* x, const float* w, Int units, Int depth, float* y) {
  const Int tasks = std::min(ceil_div(units * depth, 2 * kTaskFloats), ceil_div(units, 16));
  team.run(tasks, [=](Int task, int) {
    each_band(share(units, 16, tasks, task), [=](Int row, Int gap, auto count) INLINE {
      const float* const band = w + row * depth;
      Vec sums[count] = {};
      each_vector(depth, [&](Int k, int lanes) INLINE {
        const Vec factor = load(x + k, lanes);
        for (int r = 0; r < count; ++r)
          sums[r] += factor * load(band + r * gap * depth + k, lanes);
      });
      for (int r = 0; r < count; ++r) y[row + r * gap] = sum_of_lanes(sums[r]);
    });
  });
}

// y = x w, where w is [depth, units]. A task sums its rows of w, and the tasks' sums are added in
// order.
void combine_rows(Team& team, const float* x, const float* w, Int depth, Int units, float* y) {
  constexpr Int kColumns = 4096, kParts = 16;  // A task's sums stay in L1.
  const Int across = ceil_div(units, kColumns);
  Int parts = 1;  // A power of two shares out evenly among most numbers of threads.
  while (parts * across < kParts && parts * across * kTaskFloats < units * depth) parts *= 2;
  const Scratch sums(units, parts);
  team.run(parts * across, [&](Int task, int) {
    const Range columns = share(units, 16, across, task % across);
    float* const sum = sums.data(task / across) + columns.first;
    std::fill_n(sum, columns.count, 0.f);
    each_band(share(depth, kStreams, parts, task / across), [=](Int row, Int gap, auto count) INLINE {
      const float* const band = w + row * units + columns.first;
      Vec factors[count];
      for (int r = 0; r < count; ++r) factors[r] = splat(x[row + r * gap]);
      each_vector(columns.count, [&](Int j, int lanes) INLINE {
        Vec total = load(sum + j, lanes);
        for (int r = 0; r < count; ++r)
          total += factors[r] * load(band + r * gap * units + j, lanes);
        store(sum + j, total, lanes);
      });
    });
  });
  sums.sum(team, parts);
  std::copy_n(sums.data(), units, y);
}

// The positions in a page of the cache, as PAGE in operations/attention/cached.py.
constexpr Int kPage = 64;
// The most queries, of one key head, in a task.
constexpr Int kQueries = 4 * kStrip;

// One key head's part of the cache. A page of keys is [size, kPage], and one of values is
// [kPage, stride], so that both are second factors of a Block as they lie.
struct Head {
  float *keys, *values;
  Int size, stride;

  float* key(Int at) const { return keys + at / kPage * size * kPage + at % kPage; }
  float* value(Int at) const { return values + at * stride; }
};

// to[i * step] = scale * from[i], after a rotation by `turns` unless that is null.
void place(const float* from, const float* turns, Int size, float scale, float* to, Int step) {
  if (!turns) {
    for (Int i = 0; i < size; ++i) to[i * step] = scale * from[i];
    return;
  }
  for (Int i = 0, half = size / 2; i < half; ++i) {
    const float a = from[i], b = from[half + i], cos = turns[i], sin = turns[half + i];
    to[i * step] = scale * (a * cos - b * sin);
    to[(half + i) * step] = scale * (b * cos + a * sin);
  }
}

// Replaces the first `seen` scores with their softmax, and the rest of `width` with zeros.
void softmax(float* scores, Int seen, Int width) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  const Int whole = round_up(seen, kLanes);
  std::fill(scores + seen, scores + whole, kLowest);
  std::fill(scores + whole, scores + width, 0.f);
  Vec tops = splat(kLowest), sums{};
  for (Int j = 0; j < whole; j += kLanes) tops = load(scores + j) > tops ? load(scores + j) : tops;
  float top = kLowest;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  for (Int j = 0; j < whole; j += kLanes) {
    const Vec e = exp(load(scores + j) - top);
    store(scores + j, e), sums += e;
  }
  const float scale = 1 / sum_of_lanes(sums);
  for (Int j = 0; j < whole; j += kLanes) store(scores + j, load(scores + j) * scale);
}

// A query of one head: its offset in the queries and the result, and the keys that it sees.
struct Query {
  Int offset, seen;
};

// Attention for up to kQueries queries, in ascending order of `seen`.
void attend(const Head& head, const Query* queries, Int count, const float* q,
            const float* rotation, float* y, float* scratch) {
  const Int size = head.size, seen = queries[count - 1].seen, width = round_up(seen, kPage);
  float *const scaled = scratch, *const scores = scratch + round_up(count * size, 16);
  Int scaled_rows[kQueries], score_rows[kQueries], y_rows[kQueries];
  for (Int i = 0; i < count; ++i) {
    scaled_rows[i] = i * size, score_rows[i] = i * staggered(width), y_rows[i] = queries[i].offset;
    const float* const turns = rotation ? rotation + (queries[i].seen - 1) * size : nullptr;
    place(q + queries[i].offset, turns, size, 1 / std::sqrt(float(size)), scaled + i * size, 1);
  }
  const std::vector<Int> columns = multiples(std::max(size, kPage), 1);
  for (Int first = 0; first < seen; first += kPage)
    multiply({count, kPage, size, scaled, scaled_rows, columns.data(), head.key(first), kPage,
              kLanes, scores + first, score_rows});
  for (Int i = 0; i < count; ++i) softmax(scores + score_rows[i], queries[i].seen, width);
  for (Int first = 0; first < seen; first += kPage)
    multiply({count, size, std::min(kPage, seen - first), scores + first, score_rows,
              columns.data(), head.value(first), head.stride, kLanes, y, y_rows, first > 0});
}

}  // namespace

// (x, w, bias, residual, gate) -> epilogue(x w), for one row x. `w` may be transposed.
KERNEL(matvec) {
  const Array &x = call.inputs[0], &y = call.outputs[0];
  if (call.integer("transposed"))
    dot_with_rows(call.team, x.data, call.inputs[1].data, y.size, x.size, y.data);
  else
    combine_rows(call.team, x.data, call.inputs[1].data, x.size, y.size, y.data);
  const Epilogue epilogue{call.inputs[2].data, call.inputs[3].data, activation_of(call), nullptr,
                          call.inputs[4].data};
  each_vector(y.size, [&](Int j, int lanes) INLINE {
    store(y.data + j, epilogue.begin(load(y.data + j, lanes), j, j, lanes), lanes);
  });
  const Int first_row = 0;
  if (!epilogue.simple()) epilogue.activate(y.data, &first_row, 1, y.size);
}

// (query, key, value, mask, needed, rotation, keys, values, length) -> (y, keys, values, length)
//
// Appends one sequence's unmasked keys and values to the cache, in place, and gives each needed
// query's attention to the cache up to its own position. The other queries give zeros.
KERNEL(cached_attention) {
  const Array &query = call.inputs[0], &key = call.inputs[1], &value = call.inputs[2];
  const Array &y = call.outputs[0], &keys = call.outputs[1], &values = call.outputs[2];
  const auto flags = [&](int i) { return reinterpret_cast<const bool*>(call.inputs[i].data); };
  const bool *const mask = flags(3), *const needed = flags(4);
  const float* const rotation = call.inputs[5].data;
  const Int heads = keys.shape[0], capacity = keys.shape[1] * kPage, size = keys.shape[2];
  const Int group = query.channels() / size / heads, stride = values.channels();
  const auto head = [&](Int h) {
    return Head{keys.data + h * capacity * size, values.data + h * capacity * stride, size, stride};
  };

  const Int length = *reinterpret_cast<const std::int32_t*>(call.inputs[8].data);
  Int seen = std::clamp<Int>(length, 0, capacity);
  std::vector<Query> queries;  // Those of the first key head.
  for (Int t = 0; t < query.rows(); ++t) {
    if ((!mask || mask[t]) && seen < capacity) {
      for (Int h = 0; h < heads; ++h) {
        const Int at = (t * heads + h) * size;
        const float* const turns = rotation ? rotation + seen * size : nullptr;
        place(key.data + at, turns, size, 1, head(h).key(seen), kPage);
        std::copy_n(value.data + at, size, head(h).value(seen));
      }
      ++seen;
    }
    if ((!needed || needed[t]) && seen > 0)
      for (Int g = 0; g < group; ++g) queries.push_back({t * query.channels() + g * size, seen});
    else
      std::fill_n(y.data + t * y.channels(), y.channels(), 0.f);
  }
  *reinterpret_cast<std::int32_t*>(call.outputs[3].data) = seen;

  const Int count = queries.size(), tiles = ceil_div(count, kQueries);
  const Scratch scratch(std::min(count, kQueries) * (size + staggered(round_up(seen, kPage))) + 16,
                        call.team.size());
  call.team.run(heads * tiles, [&](Int task, int member) {
    const Int h = task / tiles, first = task % tiles * kQueries, shift = h * group * size;
    attend(head(h), queries.data() + first, std::min(kQueries, count - first), query.data + shift,
           rotation, y.data + shift, scratch.local(member));
  });
}

}  // namespace singax
