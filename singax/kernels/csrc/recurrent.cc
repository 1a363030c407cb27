// The recurrence of an LSTM or a GRU over a whole sequence.
//
// Rows of the batch do not depend on each other, so each thread takes some of them through all the
// steps and never waits for another. Only a batch too small to share is split by columns instead.
#include <cmath>

#include "core/block.h"

namespace singax {
namespace {

// A cell is one step for one vector of units. Its state is h and c.
//
// `advance` takes the input's part of the gates and the hidden state's, leaves the activated gates
// in place of the first, and returns the one other value that the backward pass needs. `retreat`
// puts the gradients of the two parts in their places, and takes dh and dc back one step, all but
// what reaches dh through the hidden weights.
struct Lstm {
  static constexpr int kGates = 4;

  INLINE static Vec advance(Vec* gates, const Vec* hidden, Vec& h, Vec& c) {
    const Vec i = gates[0] = sigmoid(gates[0] + hidden[0]);
    const Vec f = gates[1] = sigmoid(gates[1] + hidden[1]);
    const Vec g = gates[2] = tanh(gates[2] + hidden[2]);
    const Vec o = gates[3] = sigmoid(gates[3] + hidden[3]), before = c;
    c = f * before + i * g;
    h = o * tanh(c);
    return before;
  }

  INLINE static void retreat(Vec* gates, Vec* hidden, Vec, Vec before, Vec& dh, Vec& dc) {
    const Vec i = gates[0], f = gates[1], g = gates[2], o = gates[3];
    const Vec squashed = tanh(f * before + i * g), dcell = dc + dh * o * (1 - squashed * squashed);
    hidden[0] = gates[0] = dcell * g * i * (1 - i);
    hidden[1] = gates[1] = dcell * before * f * (1 - f);
    hidden[2] = gates[2] = dcell * i * (1 - g * g);
    hidden[3] = gates[3] = dh * squashed * o * (1 - o);
    dh = Vec{}, dc = dcell * f;
  }
};

// Its c is the hidden bias: a state that never changes, so that dc adds up the bias's gradient.
struct Gru {
  static constexpr int kGates = 3;

  INLINE static Vec advance(Vec* gates, const Vec* hidden, Vec& h, Vec& c) {
    const Vec r = gates[0] = sigmoid(gates[0] + hidden[0]);
    const Vec z = gates[1] = sigmoid(gates[1] + hidden[1]), recalled = hidden[2] + c;
    const Vec n = gates[2] = tanh(gates[2] + r * recalled);
    h = z * h + (1 - z) * n;
    return recalled;
  }

  INLINE static void retreat(Vec* gates, Vec* hidden, Vec h, Vec recalled, Vec& dh, Vec& dc) {
    const Vec r = gates[0], z = gates[1], n = gates[2], dn = dh * (1 - z) * (1 - n * n);
    hidden[0] = gates[0] = dn * recalled * r * (1 - r);
    hidden[1] = gates[1] = dh * (h - n) * z * (1 - z);
    hidden[2] = dn * r, gates[2] = dn;
    dh *= z, dc += dn * r;
  }
};

// One thread's rows of the batch, with the two sides of their product with the hidden weights.
class Share {
 public:
  // `weights` are from `pack_matrix`. Each of `parts` threads keeps some of their columns in cache.
  Share(const Array& weights, Int columns, Int rows, Int parts)
      : weights_(weights.data),
        depth_(weights.shape[1]),
        columns_(columns),
        width_(round_up(ceil_div(columns, parts), kLanes)),
        left_(staggered(depth_), rows),
        result_(staggered(columns), rows),
        left_rows_(rows),
        result_rows_(rows),
        left_columns_(multiples(depth_, 1)) {}

  float* left(Int row) const { return left_.data(row); }
  float* result(Int row) const { return result_.data(row); }

  // Gives the row a part in the next product.
  void include(Int row) {
    left_rows_[count_] = left(row) - left(0), result_rows_[count_++] = result(row) - result(0);
  }

  // result = left * weights, or result += left * weights, for the included rows.
  void multiply(Team& team, bool accumulate) {
    team.run(count_ ? ceil_div(columns_, width_) : 0, [&](Int part, int) {
      const Int j = part * width_;
      // A panel of this depth stays in cache while all the rows pass over it.
      for (Int k = 0; k < depth_; k += 256)
        singax::multiply({count_, std::min(width_, columns_ - j), std::min<Int>(256, depth_ - k),
                          left(0) + k, left_rows_.data(), left_columns_.data(),
                          weights_ + j * depth_ + k * kLanes, kLanes, depth_ * kLanes,
                          result(0) + j, result_rows_.data(), accumulate || k > 0});
    });
    count_ = 0;
  }

 private:
  const float* weights_;
  Int depth_, columns_, width_, count_ = 0;
  Scratch left_, result_;
  std::vector<Int> left_rows_, result_rows_, left_columns_;
};

// Calls body(share, first row, number of rows, the team for its products) to cover the batch.
template <typename Body>
void each_share(Team& team, Int batch, const Array& weights, Int columns, Body body) {
  // Under four rows, a thread would spend its time fetching the weights.
  const Int shares = std::min(ceil_div(batch, 4), round_up(ceil_div(batch, 48), team.size()));
  const Int parts = shares == 1 ? std::clamp<Int>(weights.size >> 16, 1, team.size()) : 1;
  std::vector<std::unique_ptr<Share>> own(shares == 1 ? 1 : team.size());
  for (auto& share : own)
    share = std::make_unique<Share>(weights, columns, ceil_div(batch, shares), parts);
  if (shares == 1) return body(*own[0], 0, batch, team);
  team.run(shares, [&](Int share, int member) {
    Team alone;
    const Int first = batch * share / shares;
    body(*own[member], first, batch * (share + 1) / shares - first, alone);
  });
}

// The row of a table that a token selects, or null if there is none.
float* row_of(const Array& table, const Array& tokens, Int at) {
  const Int token = reinterpret_cast<const std::int32_t*>(tokens.data)[at];
  return token >= 0 && token < table.rows() ? table.data + token * table.channels() : nullptr;
}

// (projected inputs, tokens, packed hidden weights, h, c, mask)
//   -> (ys, h, c, and if wanted each step's gates, h before it, and value for `retreat`)
// With tokens, the inputs are a table with a row for each. Without, the gates may take their place.
template <typename Cell>
void forward(const Call& call) {
  constexpr int kGates = Cell::kGates;
  const auto &in = call.inputs, &out = call.outputs;
  const Int batch = out[0].shape[0], steps = out[0].shape[1], units = out[0].channels();
  const Int width = kGates * units;
  const float* const mask = in[5].data;
  float *const ys = out[0].data, *const cells = out[2].data;
  float *const activated = out[3].data, *const h_before = out[4].data, *const kept = out[5].data;
  const std::vector<float> unknown(in[1].data ? width : 0, NAN);
  std::copy_n(in[4].data, in[4].size, cells);

  const auto step = [=, &unknown](Int at, const float* hidden, float* hs, float* cs) INLINE {
    const float* x = in[1].data ? row_of(in[0], in[1], at) : in[0].data + at * width;
    if (!x) x = unknown.data();
    each_vector(units, [&](Int j, int lanes) INLINE {
      Vec gates[kGates], recurrent[kGates], h = load(hs + j, lanes), c = load(cs + j, lanes);
      UNROLL for (int g = 0; g < kGates; ++g) {
        prefetch(x + g * units + j, width);
        gates[g] = load(x + g * units + j, lanes);
        recurrent[g] = load(hidden + g * units + j, lanes);
      }
      if (activated) store(h_before + at * units + j, h, lanes);
      const Vec extra = Cell::advance(gates, recurrent, h, c);
      store(hs + j, h, lanes), store(cs + j, c, lanes), store(ys + at * units + j, h, lanes);
      if (!activated) return;
      store(kept + at * units + j, extra, lanes);
      UNROLL for (int g = 0; g < kGates; ++g)
        store(activated + at * width + g * units + j, gates[g], lanes);
    });
  };
  each_share(call.team, batch, in[2], width, [&](Share& share, Int first, Int rows, Team& team) {
    for (Int r = 0; r < rows; ++r)
      std::copy_n(in[3].data + (first + r) * units, units, share.left(r));
    for (Int t = 0; t < steps; ++t) {
      for (Int r = 0; r < rows; ++r)
        if (!mask || mask[(first + r) * steps + t]) share.include(r);
      share.multiply(team, false);
      for (Int r = 0, at = first * steps + t; r < rows; ++r, at += steps) {
        if (!mask || mask[at]) {
          step(at, share.result(r), share.left(r), cells + (first + r) * units);
        } else {
          std::fill_n(ys + at * units, units, 0.0f);
          if (activated) std::fill_n(h_before + at * units, units, 0.0f);
        }
      }
    }
    for (Int r = 0; r < rows; ++r)
      std::copy_n(share.left(r), units, out[1].data + (first + r) * units);
  });
}

// (the three saved results, packed transposed hidden weights, dys, dh, dc, mask)
//   -> (the gradient of the input's part of the gates, of the hidden part if wanted, dh, dc)
// The first result may take the place of the gates.
template <typename Cell>
void backward(const Call& call) {
  constexpr int kGates = Cell::kGates;
  const auto &in = call.inputs, &out = call.outputs;
  const Int batch = in[4].shape[0], steps = in[4].shape[1], units = in[4].channels();
  const Int width = kGates * units;
  const float *const activated = in[0].data, *const h_before = in[1].data, *const kept = in[2].data;
  const float *const dys = in[4].data, *const mask = in[7].data;
  float *const dinput = out[0].data, *const dhidden = out[1].data, *const dcells = out[3].data;
  std::copy_n(in[6].data, in[6].size, dcells);

  const auto step = [=](Int at, float* left, float* dhs, float* dcs) INLINE {
    each_vector(units, [&](Int j, int lanes) INLINE {
      const auto read = [&](const float* from, Int row) INLINE {
        prefetch(from + at * row + j, -row);
        return load(from + at * row + j, lanes);
      };
      Vec gates[kGates], hidden[kGates];
      UNROLL for (int g = 0; g < kGates; ++g) gates[g] = read(activated + g * units, width);
      Vec dh = load(dhs + j, lanes) + read(dys, units), dc = load(dcs + j, lanes);
      Cell::retreat(gates, hidden, load(h_before + at * units + j, lanes), read(kept, units), dh, dc);
      store(dhs + j, dh, lanes), store(dcs + j, dc, lanes);
      UNROLL for (int g = 0; g < kGates; ++g) {
        store(dinput + at * width + g * units + j, gates[g], lanes);
        store(left + g * units + j, hidden[g], lanes);
      }
    });
    if (dhidden) std::copy_n(left, width, dhidden + at * width);
  };
  each_share(call.team, batch, in[3], units, [&](Share& share, Int first, Int rows, Team& team) {
    for (Int r = 0; r < rows; ++r)
      std::copy_n(in[5].data + (first + r) * units, units, share.result(r));
    for (Int t = steps - 1; t >= 0; --t) {
      for (Int r = 0, at = first * steps + t; r < rows; ++r, at += steps) {
        if (!mask || mask[at]) {
          step(at, share.left(r), share.result(r), dcells + (first + r) * units);
          share.include(r);
        } else {
          std::fill_n(dinput + at * width, width, 0.0f);
          if (dhidden) std::fill_n(dhidden + at * width, width, 0.0f);
        }
      }
      share.multiply(team, true);
    }
    for (Int r = 0; r < rows; ++r)
      std::copy_n(share.result(r), units, out[2].data + (first + r) * units);
  });
}

}  // namespace

KERNEL(lstm) { forward<Lstm>(call); }
KERNEL(lstm_gradient) { backward<Lstm>(call); }
KERNEL(gru) { forward<Gru>(call); }
KERNEL(gru_gradient) { backward<Gru>(call); }

// (x, tokens) -> a table with, for each token, the sum of its rows of x
KERNEL(sum_by_token) {
  const Array &x = call.inputs[0], &tokens = call.inputs[1], &table = call.outputs[0];
  const Int width = x.channels(), tasks = std::min<Int>(table.rows(), call.team.size());
  call.team.run(tasks, [&](Int task, int) {
    for (Int token = task; token < table.rows(); token += tasks)
      std::fill_n(table.data + token * width, width, 0.0f);
    for (Int at = 0; at < tokens.size; ++at) {
      float* const sum = row_of(table, tokens, at);
      if (!sum || (sum - table.data) / width % tasks != task) continue;
      each_vector(width, [&](Int j, int lanes) INLINE {
        store(sum + j, load(sum + j, lanes) + load(x.data + at * width + j, lanes), lanes);
      });
    }
  });
}

}  // namespace singax
