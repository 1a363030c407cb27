// Flash attention. The scores exist for one block of queries and keys at a time, and the backward
// pass computes them again. It needs only each query's highest score and the sum of its powers.
#include "attention.h"

#include <limits>
#include <utility>

namespace singax {
namespace {

constexpr Int kQueries = 4 * kStrip, kKeys = 256, kScores = staggered(kKeys);
// The backward pass splits the keys of a head until it has this many tasks. The split changes the
// order of a sum, so it cannot follow the number of threads.
constexpr Int kTasks = 8;

INLINE inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

template <int Half = kLanes / 2>
INLINE inline float max_of_lanes(Vec x) {
  Vec other;
  UNROLL for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ Half];
  if constexpr (Half > 1) return max_of_lanes<Half / 2>(larger(x, other));
  return larger(x, other)[0];
}

// The products of a block. A `staged` matrix has a head's features in each row, and `packed` is
// the transpose of one.
class Products {
 public:
  explicit Products(const Attention& a)
      : size_(a.size),
        pitch_(a.pitch),
        adjacent_(multiples(std::max(kKeys, a.size), 1)),
        staged_(multiples(kQueries, a.pitch)),
        scores_(multiples(kQueries, kScores)) {}

  void transpose(const float* staged, Int keys, float* packed) const {
    pack(staged, adjacent_.data(), pitch_, size_, round_up(keys, kLanes), packed);
  }

  // scores = staged packed
  void score(const float* staged, const float* packed, float* scores, Int queries, Int keys) const {
    multiply({queries, round_up(keys, kLanes), size_, staged, staged_.data(), adjacent_.data(),
              packed, kLanes, size_ * kLanes, scores, scores_.data()});
  }

  // sums += scores staged
  void sum_keys(const float* scores, const float* staged, float* sums, Int queries,
                Int keys) const {
    multiply({queries, size_, keys, scores, scores_.data(), adjacent_.data(), staged, pitch_,
              kLanes, sums, staged_.data(), true});
  }

  // sums += transpose(scores) staged
  void sum_queries(const float* scores, const float* staged, float* sums, Int queries,
                   Int keys) const {
    multiply({keys, size_, queries, scores, adjacent_.data(), scores_.data(), staged, pitch_,
              kLanes, sums, staged_.data(), true});
  }

 private:
  const Int size_, pitch_;
  const std::vector<Int> adjacent_, staged_, scores_;
};

// The softmax of one query, as its keys arrive block by block.
struct Softmax {
  float top = std::numeric_limits<float>::lowest();
  Vec total = {};

  // Shuts out the scores from `seen` on, and rescales what has been summed to the new maximum.
  INLINE void raise(float* scores, Int seen, Int keys, float* sums, Int size, bool started) {
    for (Int j = seen / kLanes * kLanes; j < keys; j += kLanes)
      store(scores + j, numbers(j) < int(seen) ? load(scores + j) : splat(-__builtin_inff()));
    Vec highest = splat(top);
    for (Int j = 0; j < keys; j += kLanes) highest = larger(load(scores + j), highest);
    const float before = std::exchange(top, max_of_lanes(highest));
    if (!started || top == before) return;
    const Vec factor = exp(splat(before - top));
    total *= factor;
    for (Int j = 0; j < size; j += kLanes) store(sums + j, load(sums + j) * factor);
  }

  // Turns the scores of the keys from `first` on into the weights of their values.
  INLINE void weigh(float* scores, Int first, Int keys, Attention::Dropout dropout) {
    Vec sum = total;
    const float shift = top;
    for (Int j = 0; j < keys; j += kLanes) {
      const Vec power = exp(load(scores + j) - shift);
      sum += power;
      store(scores + j, dropout ? dropout(power, numbers(first + j)) : power);
    }
    total = sum;
  }
};

// One thread's forward pass for the queries that share a head of keys and values.
class Forward {
 public:
  static Int floats(const Attention& a) {
    return (2 * round_up(a.in.keys.length, kLanes) + 2 * kQueries + 1) * a.pitch + kStrip * kScores;
  }

  Forward(const Attention& a, const Products& products, Int example, Int kv_head, float* memory)
      : a(a), products(products), example(example) {
    const Int count = a.keys(example), span = round_up(count, kLanes) * a.pitch;
    scores = memory, queries = scores + kStrip * kScores, sums = queries + kQueries * a.pitch;
    start = sums + kQueries * a.pitch, values = start + a.pitch, packed_keys = values + span;
    for (Int first = 0; first < count; first += kKeys) {
      const Int keys = std::min(kKeys, count - first);
      float* const staged = values + first * a.pitch;
      a.stage_keys(a.in.keys(example, kv_head), example, first, keys, true, staged);
      products.transpose(staged, keys, packed_keys + first * a.pitch);
      a.stage_keys(a.in.values(example, kv_head), example, first, keys, false, staged);
    }
    // A value that is not finite spoils even the queries before it, as 0 * NaN does in the plain
    // product. The sums start with that, so that it does not matter which blocks are skipped.
    std::fill_n(start, a.pitch, 0.f);
    if (a.causal)
      each_group(a.size, [&](auto group) INLINE {
        Vec sum[group.size] = {};
        for (Int j = 0; j < count; ++j)
          UNROLL for (int v = 0; v < group.size; ++v)
            sum[v] += 0 * group.load(values + j * a.pitch, v);
        UNROLL for (int v = 0; v < group.size; ++v) group.store(start, v, sum[v]);
      });
  }

  // Attends with a block of one head's queries. `saved` is null, or has two floats for each query.
  void attend(Int head, Int first, Rows y, float* saved) {
    const Int count = std::min(kQueries, a.queries(example) - first);
    Softmax softmax[kQueries];
    a.stage_queries(a.in.queries(example, head), example, first, count, queries);
    for (Int i = 0; i < count; ++i) {
      a.copy(start, sums + i * a.pitch);
      a.request(y, a.query_position(example, first + i));
    }
    for (Int key = 0; key < a.seen(example, first + count - 1); key += kKeys)
      for (Int i = 0; i < count; i += kStrip)
        add_keys(head, first, i, std::min(i + kStrip, count), key, softmax);
    for (Int i = 0, query = first; i < count; ++i, ++query) {
      const bool sees = a.seen(example, query);
      const float share = sees ? 1 / sum_of_lanes(softmax[i].total) : 0;
      float* const to = y[a.query_position(example, query)];
      if (sees)
        a.copy(sums + i * a.pitch, to, share * a.boost);
      else
        std::fill_n(to, a.size, 0.f);
      if (saved) saved[2 * query] = softmax[i].top, saved[2 * query + 1] = share;
    }
  }

 private:
  // Adds the block of keys from `key` on to the staged queries from `begin` to `end`.
  void add_keys(Int head, Int first, Int begin, Int end, Int key, Softmax* softmax) {
    const auto seen = [&](Int i) {
      return std::clamp<Int>(a.seen(example, first + i) - key, 0, kKeys);
    };
    const auto row = [&](Int i) { return scores + (i - begin) * kScores; };
    const Int rows = end - begin, keys = seen(end - 1);
    if (keys == 0) return;
    products.score(queries + begin * a.pitch, packed_keys + key * a.pitch, scores, rows, keys);
    for (Int i = begin; i < end; ++i)
      softmax[i].raise(row(i), seen(i), keys, sums + i * a.pitch, a.size, key > 0);
    for (Int i = begin; i < end; ++i)
      softmax[i].weigh(row(i), key, keys, a.dropout(example, first + i, head));
    products.sum_keys(scores, values + key * a.pitch, sums + begin * a.pitch, rows, keys);
  }

  const Attention& a;
  const Products& products;
  const Int example;
  float *scores, *queries, *sums, *start, *values, *packed_keys;
};

// One thread's backward pass for every `parts`th block of one head's keys, from block `part` on.
class Backward {
 public:
  static Int floats(const Attention& a, Int parts) {
    const Int blocks = ceil_div(ceil_div(a.in.keys.length, kKeys), parts);
    return (5 * blocks * block_rows(a) + 3 * kQueries) * a.pitch + 2 * kQueries * kScores;
  }

  Backward(const Attention& a, const Products& products, Int example, Int kv_head, Int part,
           Int parts, float* memory)
      : a(a), products(products), example(example), part(part), parts(parts) {
    weights = memory, dscores = weights + kQueries * kScores;
    queries = dscores + kQueries * kScores, dys = queries + kQueries * a.pitch;
    dqueries = dys + kQueries * a.pitch, blocks = dqueries + kQueries * a.pitch;
    each_block(a.keys(example), [&](const Keys& k) {
      a.stage_keys(a.in.values(example, kv_head), example, k.first, k.count, false, k.staged);
      products.transpose(k.staged, k.count, k.packed_values);
      a.stage_keys(a.in.keys(example, kv_head), example, k.first, k.count, true, k.staged);
      products.transpose(k.staged, k.count, k.packed_keys);
      std::fill_n(k.dkeys, k.count * a.pitch, 0.f);
      std::fill_n(k.dvalues, k.count * a.pitch, 0.f);
    });
  }

  // Adds what a block of one head's queries gives to the keys and values, and writes what these
  // keys give to the queries.
  void add_queries(Int head, Int first, Rows y, Rows dy, const float* saved, Rows dq) {
    const Int count = std::min(kQueries, a.queries(example) - first);
    Query own[kQueries];
    a.stage_queries(a.in.queries(example, head), example, first, count, queries);
    for (Int i = 0, query = first; i < count; ++i, ++query) {
      const Int t = a.query_position(example, query);
      a.request(y, t + a.kAhead), a.request(dy, t + a.kAhead);
      Vec dot = {};
      each_vector(a.size, [&](Int j, int lanes) INLINE {
        const Vec gradient = load(dy[t] + j, lanes);
        dot += gradient * load(y[t] + j, lanes);
        store(dys + i * a.pitch + j, gradient);
        store(dqueries + i * a.pitch + j, Vec{});
      });
      own[i] = {a.seen(example, query), saved[2 * query], saved[2 * query + 1], sum_of_lanes(dot),
                a.dropout(example, query, head)};
    }
    each_block(own[count - 1].seen, [&](const Keys& k) { meet(own, count, k); });
    for (Int i = 0; i < count; ++i)
      a.copy(dqueries + i * a.pitch, dq[a.query_position(example, first + i)], a.scale,
             a.query_turn(example, first + i), -1);
  }

  void write_keys(Rows dk, Rows dv) const {
    each_block(a.keys(example), [&](const Keys& k) {
      for (Int j = 0; j < k.count; ++j) {
        const Int t = a.key_position(example, k.first + j);
        a.copy(k.dkeys + j * a.pitch, dk[t], 1, a.key_turn(k.first + j), -1);
        a.copy(k.dvalues + j * a.pitch, dv[t]);
      }
    });
    if (part == 0) a.clear_masked(dk, example), a.clear_masked(dv, example);
  }

 private:
  struct Keys {
    Int first, count;
    float *staged, *packed_keys, *packed_values, *dkeys, *dvalues;
  };

  struct Query {
    Int seen;
    float top, share;
    float mean;  // Of the gradients of its probabilities, weighted by those.
    Attention::Dropout dropout;
  };

  static Int block_rows(const Attention& a) {
    return std::min(kKeys, round_up(a.in.keys.length, kLanes));
  }

  // Calls body(keys) for this part's blocks among the first `count` keys.
  template <typename Body>
  void each_block(Int count, Body body) const {
    const Int span = block_rows(a) * a.pitch;
    float* at = blocks;
    for (Int first = part * kKeys; first < count; first += parts * kKeys, at += 5 * span)
      body({first, std::min(kKeys, count - first), at, at + span, at + 2 * span, at + 3 * span,
            at + 4 * span});
  }

  // The five products of the staged queries and a block of keys, in strips that skip masked parts.
  void meet(const Query* own, Int count, const Keys& k) {
    const auto seen = [&](Int i) { return std::clamp<Int>(own[i].seen - k.first, 0, k.count); };
    for (Int begin = 0; begin < count; begin += kStrip) {
      const Int rows = std::min(kStrip, count - begin), keys = seen(begin + rows - 1);
      const Int staged = begin * a.pitch, scores = begin * kScores;
      if (keys == 0) continue;
      products.score(queries + staged, k.packed_keys, weights + scores, rows, keys);
      products.score(dys + staged, k.packed_values, dscores + scores, rows, keys);
      // The products below read on to the end of a strip of keys.
      const Int read = std::min(round_up(keys, kStrip), k.count);
      for (Int i = begin; i < begin + rows; ++i) differentiate(own[i], i, k.first, seen(i), read);
      products.sum_keys(dscores + scores, k.staged, dqueries + staged, rows, keys);
    }
    for (const bool values : {true, false})
      for (Int key = 0, i = 0; key < k.count; key += kStrip) {
        while (seen(i) <= key) ++i;
        products.sum_queries((values ? weights : dscores) + i * kScores + key,
                             (values ? dys : queries) + i * a.pitch,
                             (values ? k.dvalues : k.dkeys) + key * a.pitch, count - i,
                             std::min(kStrip, k.count - key));
      }
  }

  // Turns row i's scores into weights, and its weights' gradients into those of the scores.
  INLINE void differentiate(Query query, Int i, Int first, Int seen, Int keys) const {
    float *const weight = weights + i * kScores, *const gradient = dscores + i * kScores;
    const float boost = a.boost;
    Int j = 0;
    for (; j < seen; j += kLanes) {
      const Vec probability = exp(load(weight + j) - query.top) * query.share;
      const Vec kept =
          query.dropout ? query.dropout(probability * boost, numbers(first + j)) : probability;
      store(weight + j, kept);
      store(gradient + j, kept * load(gradient + j) - probability * query.mean);
    }
    for (j = seen / kLanes * kLanes; j < keys; j += kLanes) {
      const Ints visible = numbers(j) < int(seen);
      store(weight + j, visible ? load(weight + j) : Vec{});
      store(gradient + j, visible ? load(gradient + j) : Vec{});
    }
  }

  const Attention& a;
  const Products& products;
  const Int example, part, parts;
  float *weights, *dscores, *queries, *dys, *dqueries, *blocks;
};

// A part of the work on one head of keys and values.
struct Task {
  Int example, kv_head, part;
};

// Calls body(task, memory) for each task, with the `floats` of scratch memory that its thread has.
template <typename Body>
void each_task(Team& team, const Attention& a, Int parts, Int floats, const Body& body) {
  const Int heads = a.batch * a.kv_heads, threads = team.size(), each = heads / threads;
  const Scratch memory(floats, threads);
  team.run(heads * parts, [&](Int task, int member) {
    // Adjacent heads share pages and even cache lines, so those that run at once lie far apart.
    const Int turn = task % heads;
    const Int head = turn < each * threads ? turn % threads * each + turn / threads : turn;
    body(Task{head / a.kv_heads, head % a.kv_heads, task / heads}, memory.local(member));
  });
}

}  // namespace

// (queries, keys, values, mask, rotation, seeds) -> (y, [batch, heads, length, 2] if it is wanted)
KERNEL(attention) {
  const Attention a(call);
  const Products products(a);
  const Heads y{call.outputs[0].data, a.length, a.heads * a.size, a.size};
  float* const saved = call.outputs[1].data;
  const Int groups = a.batch * a.kv_heads, blocks = ceil_div(a.length, kQueries);
  // Each part stages the keys again, so there are only as many as keep the threads busy.
  const Int parts = std::min(a.group * blocks, ceil_div(3 * call.team.size() - 2, groups));
  each_task(call.team, a, parts, Forward::floats(a), [&](Task task, float* memory) {
    const auto [example, kv_head, part] = task;
    Forward forward(a, products, example, kv_head, memory);
    for (Int item = part; item < a.group * blocks; item += parts) {
      const Int head = kv_head * a.group + item / blocks, first = item % blocks * kQueries;
      if (a.skip && first == 0) a.clear_masked(y(example, head), example);
      if (first >= a.queries(example)) continue;
      forward.attend(head, first, y(example, head),
                     saved ? saved + 2 * (example * a.heads + head) * a.length : nullptr);
    }
  });
}

// (attention's operands, its results, dy) -> (dqueries, dkeys, dvalues), which may replace theirs
KERNEL(attention_gradient) {
  const Attention a(call);
  const Products products(a);
  const Int width = a.heads * a.size, groups = a.batch * a.kv_heads;
  const Heads y{call.inputs[6].data, a.length, width, a.size};
  const Heads dy{call.inputs[8].data, a.length, width, a.size};
  const Projections out(call.outputs.data(), a.heads, a.kv_heads);
  const Int parts = std::min(ceil_div(a.in.keys.length, kKeys), ceil_div(kTasks, groups));
  const Scratch partial(parts > 1 ? a.batch * a.length * width : 0, parts);
  each_task(call.team, a, parts, Backward::floats(a, parts), [&](Task task, float* memory) {
    const auto [example, kv_head, part] = task;
    const Heads dq = parts > 1 ? Heads{partial.data(part), a.length, width, a.size} : out.queries;
    Backward backward(a, products, example, kv_head, part, parts, memory);
    for (Int head = kv_head * a.group; head < (kv_head + 1) * a.group; ++head) {
      if (a.skip) a.clear_masked(dq(example, head), example);
      for (Int first = 0; first < a.queries(example); first += kQueries)
        backward.add_queries(head, first, y(example, head), dy(example, head),
                             call.inputs[7].data + 2 * (example * a.heads + head) * a.length,
                             dq(example, head));
    }
    backward.write_keys(out.keys(example, kv_head), out.values(example, kv_head));
  });
  if (parts == 1) return;
  call.team.split(a.batch * a.length, width * parts, [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row)
      each_vector(width, [&](Int j, int lanes) INLINE {
        Vec sum = {};
        for (Int part = 0; part < parts; ++part)
          sum += load(partial.data(part) + row * width + j, lanes);
        store(out.queries.data + row * out.queries.step + j, sum, lanes);
      });
  });
}

}  // namespace singax
