// A dense layer and its softmax cross-entropy loss, with their gradients, in three products.
//
// Only the logits of one chunk of rows exist at a time. A first pass through the classes computes
// them and their log-sum-exp. A second turns each tile of them into its gradient and multiplies
// that by both factors while it is in cache. The logits are stored class by class, so that a
// vector holds several rows and no sum runs across its lanes.
#include <cmath>
#include <limits>

#include "core/block.h"

namespace singax {
namespace {

constexpr Int kRows = 256;  // The most in a chunk: _CHUNK in operations/softmax_loss.py.
constexpr Int kTile = 96;   // The classes in a tile.
constexpr Int kParts = 32;  // The most tasks that share the tiles. Each has its own sums.
constexpr Int kDepth = 256;  // The features in one product, so that a panel of x stays in L1.

enum Input { kX, kWeight, kBias, kLabels, kRowWeights, kClassWeights };
enum Output { kCost, kNll, kAbove, kTiedBefore, kTiedAfter, kBest, kDx, kDweight, kDbias, kLogits };

// What one task has found in its classes, for each row.
struct Sums {
  float max[kRows], exp[kRows], smoothed[kRows];
  float above[kRows], tied_before[kRows], tied_after[kRows], best[kRows];
};

INLINE inline Vec larger(Vec a, Vec b) { return ((b > a) | (b != b)) ? b : a; }
INLINE inline void add(float* to, Vec x) { store(to, load(to) + x); }

// The offsets of the columns of a matrix of `depth` rows that `pack` has laid out.
std::vector<Int> packed_columns(Int columns, Int depth) {
  std::vector<Int> offsets(columns);
  for (Int j = 0; j < columns; ++j) offsets[j] = j / kLanes * depth * kLanes + j % kLanes;
  return offsets;
}

class Loss {
 public:
  explicit Loss(const Call& call) : call_(call) {
    for (Int j = 0; j < classes_; ++j) class_weights_sum_ += class_weight(j);
  }

  // Runs the rows with these indices. The first chunk overwrites the parameters' gradients.
  void run(const Int* rows, Int count, bool first) {
    rows_ = rows, count_ = count, width_ = round_up(count, kLanes), first_ = first;
    read_rows();
    std::fill(sums_.begin(), sums_.end(), Sums{});
    for (Sums& sums : sums_) {
      std::fill_n(sums.max, kRows, std::numeric_limits<float>::lowest());
      std::fill_n(sums.best, kRows, classes_);
    }
    each_tile([&](const Tile& tile) { forward(tile); });
    normalize();
    each_tile([&](const Tile& tile) {
      if (out(kBest)) rank(tile);
      if (smoothing_) smooth(tile);
      if (out(kDx) || out(kDweight) || out(kDbias)) backward(tile);
    });
    write_rows();
  }

 private:
  struct Tile {
    Int first, count, part;
    bool opens_part;
    int member;
    float* logits;
    Sums& sums;
  };

  const float* in(Input which) const { return call_.inputs[which].data; }
  float* out(Output which) const { return call_.outputs[which].data; }
  float class_weight(Int j) const { return in(kClassWeights) ? in(kClassWeights)[j] : 1; }

  // The share of a row's target that its own label has. A label past the classes has none.
  float own_share(Int r) const {
    return label_[r] < classes_ ? (1 - smoothing_) * class_weight(Int(label_[r])) : 0;
  }

  template <typename Body>
  void each_tile(Body body) {
    call_.team.run(parts_, [&](Int part, int member) {
      const Int begin = tiles_ * part / parts_, end = tiles_ * (part + 1) / parts_;
      for (Int first = begin * kTile; first < end * kTile; first += kTile)
        body(Tile{first, std::min(kTile, classes_ - first), part, first == begin * kTile, member,
                  out(kLogits) + first * stride_, sums_[part]});
    });
  }

  void read_rows() {
    for (Int r = 0; r < count_; ++r)
      std::copy_n(in(kX) + rows_[r] * features_, features_, x_.data() + r * features_);
    pack(x_.data(), adjacent_.data(), features_, features_, count_, x_transposed_.data());
    if (out(kDweight) && transposed_)
      pack(x_.data(), by_features_.data(), 1, count_, features_, x_packed_.data());
    for (Int r = 0; r < width_; ++r) label_[r] = r < count_ ? in(kLabels)[rows_[r]] : classes_;
  }

  // Copies a tile's weights, whose rows may lie far apart, to where `of_class` and `of_feature`
  // find them.
  const float* weights(const Tile& tile) const {
    float* const to = weights_.data(tile.member);
    if (transposed_)
      pack(in(kWeight) + tile.first * features_, by_features_.data(), 1, tile.count, features_, to);
    else
      pack(in(kWeight) + tile.first, by_classes_.data(), 1, features_, tile.count, to);
    return to;
  }
  const Int* of_class() const { return (transposed_ ? by_lanes_ : packed_classes_).data(); }
  const Int* of_feature(const Tile& tile) const {
    return (!transposed_ ? by_lanes_ : packed_features_[tile.count < kTile]).data();
  }

  void forward(const Tile& tile) const {
    const float* const packed = weights(tile);
    for (Int k = 0; k < features_; k += kDepth)
      multiply({tile.count, width_, std::min(kDepth, features_ - k), packed, of_class(),
                of_feature(tile) + k, x_transposed_.data() + k * kLanes, kLanes, features_ * kLanes,
                tile.logits, by_stride_.data(), k > 0});
    const float* const bias = in(kBias);
    for (Int r = 0; r < width_; r += kLanes) {
      float *const begin = tile.logits + r, *const end = begin + tile.count * stride_;
      if (bias)
        for (Int j = 0; j < tile.count; ++j) add(begin + j * stride_, splat(bias[tile.first + j]));
      const Vec before = load(tile.sums.max + r);
      Vec max = before, sum{};
      for (const float* at = begin; at < end; at += stride_) max = larger(max, load(at));
      for (const float* at = begin; at < end; at += stride_) sum += exp(load(at) - max);
      store(tile.sums.max + r, max);
      store(tile.sums.exp + r, load(tile.sums.exp + r) * exp(before - max) + sum);
    }
  }

  // Joins the tasks' sums, and works out what the second pass needs to know of each row.
  void normalize() {
    for (Int r = 0; r < width_; r += kLanes) {
      Vec max = load(sums_[0].max + r), sum{};
      for (const Sums& sums : sums_) max = larger(max, load(sums.max + r));
      for (const Sums& sums : sums_) sum += load(sums.exp + r) * exp(load(sums.max + r) - max);
      store(max_ + r, max), store(scale_ + r, sum);
    }
    for (Int r = 0; r < width_; ++r) {
      const float weight = r < count_ ? std::max(0.0f, in(kRowWeights)[rows_[r]]) : 0;
      own_[r] = label_[r] < classes_ ? out(kLogits)[Int(label_[r]) * stride_ + r] : NAN;
      log_sum_[r] = std::log(scale_[r]);
      own_target_[r] = weight * own_share(r), even_target_[r] = weight * smoothing_ / classes_;
      scale_[r] = (own_target_[r] + even_target_[r] * class_weights_sum_) / scale_[r];
    }
  }

  void rank(const Tile& tile) const {
    for (Int r = 0; r < width_; r += kLanes) {
      const Vec own = load(own_ + r), label = load(label_ + r), max = load(max_ + r);
      Vec above{}, before{}, after{}, best = load(tile.sums.best + r);
      for (Int j = 0; j < tile.count; ++j) {
        const Vec logit = load(tile.logits + j * stride_ + r), index = splat(tile.first + j);
        above = logit <= own ? above : above + 1;
        before = ((logit == own) & (index < label)) ? before + 1 : before;
        after = ((logit == own) & (index > label)) ? after + 1 : after;
        best = (((logit == max) | (logit != logit)) & (index < best)) ? index : best;
      }
      add(tile.sums.above + r, above), store(tile.sums.best + r, best);
      add(tile.sums.tied_before + r, before), add(tile.sums.tied_after + r, after);
    }
  }

  void smooth(const Tile& tile) const {
    for (Int r = 0; r < width_; r += kLanes) {
      const Vec max = load(max_ + r), log_sum = load(log_sum_ + r);
      Vec sum{};
      for (Int j = 0; j < tile.count; ++j)
        if (const float weight = class_weight(tile.first + j))  // 0 * inf must not arise.
          sum += weight * (max - load(tile.logits + j * stride_ + r) + log_sum);
      add(tile.sums.smoothed + r, sum);
    }
  }

  void backward(const Tile& tile) const {
    float* const dlogits = dlogits_.data(tile.member);
    for (Int j = 0; j < tile.count; ++j) {
      const float index = tile.first + j, weight = class_weight(tile.first + j);
      Vec sum{};
      for (Int r = 0, at = j * stride_; r < width_; r += kLanes, at += kLanes) {
        const Vec own = load(label_ + r) == index ? load(own_target_ + r) : Vec{};
        const Vec share = exp(stream(tile.logits + at, kLanes) - load(max_ + r));
        const Vec gradient = share * load(scale_ + r) - own - weight * load(even_target_ + r);
        store(dlogits + at, gradient);
        sum += gradient;
      }
      if (out(kDbias))
        for (int i = 0; i < kLanes; ++i) out(kDbias)[tile.first + j] += sum[i];
    }
    if (out(kDx))
      multiply({features_, width_, tile.count, weights(tile), of_feature(tile), of_class(), dlogits,
                stride_, kLanes, dx_.data(tile.part), by_stride_.data(), !tile.opens_part});
    if (out(kDweight) && transposed_) {
      multiply({tile.count, features_, count_, dlogits, by_stride_.data(), adjacent_.data(),
                x_packed_.data(), kLanes, count_ * kLanes, out(kDweight) + tile.first * features_,
                by_features_.data(), !first_});
    } else if (out(kDweight)) {
      float* const packed = weights_.data(tile.member);
      pack(dlogits, adjacent_.data(), stride_, count_, tile.count, packed);
      multiply({features_, tile.count, count_, x_.data(), adjacent_.data(), by_features_.data(),
                packed, kLanes, count_ * kLanes, out(kDweight) + tile.first, by_classes_.data(),
                !first_});
    }
  }

  void write_rows() const {
    if (out(kDx)) dx_.sum(call_.team, parts_);
    for (Int r = 0; r < count_; ++r) {
      const Int row = rows_[r];
      const float nll = max_[r] - own_[r] + log_sum_[r], share = own_share(r);
      float smoothed = 0;
      for (const Sums& sums : sums_) smoothed += sums.smoothed[r];
      out(kCost)[row] = (share ? share * nll : 0) + smoothing_ / classes_ * smoothed;
      for (Int k = 0; out(kDx) && k < features_; ++k)
        out(kDx)[row * features_ + k] = dx_.data()[k * stride_ + r];
      if (!out(kBest)) continue;
      out(kNll)[row] = nll, out(kBest)[row] = classes_;
      for (const Sums& sums : sums_) {
        out(kAbove)[row] += sums.above[r];
        out(kTiedBefore)[row] += sums.tied_before[r];
        out(kTiedAfter)[row] += sums.tied_after[r];
        out(kBest)[row] = std::min(out(kBest)[row], sums.best[r]);
      }
    }
  }

  const Call& call_;
  const bool transposed_ = call_.integer("transposed");
  const float smoothing_ = call_.real("smoothing");
  const Int features_ = call_.inputs[kX].channels(), classes_ = call_.outputs[kLogits].rows();
  const Int stride_ = call_.outputs[kLogits].channels();
  const Int tiles_ = ceil_div(classes_, kTile), parts_ = std::min(ceil_div(tiles_, 2), kParts);
  double class_weights_sum_ = 0;

  // Tables of offsets.
  const Int longest_ = std::max(features_, kRows);
  const std::vector<Int> adjacent_ = multiples(longest_, 1), by_lanes_ = multiples(longest_, kLanes),
                         by_features_ = multiples(kRows, features_),
                         by_classes_ = multiples(features_, classes_),
                         by_stride_ = multiples(longest_, stride_),
                         packed_classes_ = packed_columns(kTile, features_);
  // For a whole tile, and for the last one if that is shorter.
  const std::vector<Int> packed_features_[2] = {packed_columns(features_, kTile),
                                                packed_columns(features_, classes_ % kTile)};

  // The chunk. A row's gradient is exp(logit - max) * scale, less its targets.
  const Int* rows_ = nullptr;
  Int count_ = 0, width_ = 0;
  bool first_ = true;
  float label_[kRows], max_[kRows], log_sum_[kRows], own_[kRows];
  float scale_[kRows], own_target_[kRows], even_target_[kRows];
  std::vector<Sums> sums_ = std::vector<Sums>(parts_);
  const Scratch x_{stride_ * features_}, x_transposed_{stride_ * features_},
      x_packed_{stride_ * round_up(features_, kLanes)},
      dx_{out(kDx) ? features_ * stride_ : 0, parts_},
      weights_{kTile * round_up(longest_, kLanes), call_.team.size()},
      dlogits_{kTile * stride_, call_.team.size()};
};

}  // namespace

// The operands are the `Input`s and the results the `Output`s. The last result is scratch memory,
// [classes, at least a chunk's rows]. The gradients are those of the weighted sum of the costs.
// A row with a negative label takes no work, and its results are 0.
KERNEL(dense_softmax_loss) {
  const Array& labels = call.inputs[kLabels];
  std::vector<Int> rows;
  for (Int row = 0; row < labels.size; ++row)
    if (labels.data[row] >= 0) rows.push_back(row);
  for (int i = kCost; i <= kDbias; ++i)
    if (i != kDweight || rows.empty()) std::fill_n(call.outputs[i].data, call.outputs[i].size, 0.0f);
  if (rows.empty()) return;
  Loss loss(call);
  const Int count = rows.size(), step = round_up(ceil_div(count, ceil_div(count, kRows)), 16);
  for (Int first = 0; first < count; first += step)
    loss.run(rows.data() + first, std::min(step, count - first), first == 0);
}

}  // namespace singax
