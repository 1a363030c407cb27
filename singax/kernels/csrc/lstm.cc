// The recurrence of an LSTM over a whole sequence.
//
// The hidden weights are packed once. Rows of the batch do not depend on each other, so each
// thread takes some of them through all the steps and never waits for another. Only a batch too
// small to share is split by columns instead.
#include "block.h"

namespace singax {
namespace {

// One thread's rows of the batch, with the two sides of their product with the hidden weights.
struct Rows {
  Int first, count;
  float *left, *result;
  Int left_step, result_step;
};

// The hidden weights, packed: the matrix whose elements are from[k * row_step + j * column_step].
struct Weights {
  Weights(Team& team, const float* from, Int depth, Int columns, Int row_step, Int column_step)
      : depth(depth), columns(columns), packed(depth * round_up(columns, kLanes)) {
    const auto rows = multiples(depth, row_step);
    team.run(ceil_div(columns, 64), [&](Int task, int) {
      const Int j = task * 64;
      pack(from + j * column_step, rows.data(), column_step, depth, std::min<Int>(64, columns - j),
           packed.data() + j * depth);
    });
  }

  Int depth, columns;
  Scratch packed;
};

// Calls body(rows, product) on shares of the batch. product() multiplies rows.left by the weights.
template <typename Body>
void each_share(Team& team, Int batch, const Weights& weights, Body body) {
  const Int depth = weights.depth, columns = weights.columns;
  // Under four rows, a thread would spend its time fetching the weights.
  const Int shares = std::min(ceil_div(batch, 4), round_up(ceil_div(batch, 48), team.size()));
  // So a small batch is one share, and its threads each keep some of the columns in cache.
  const Int parts = shares == 1 ? std::clamp<Int>(depth * columns >> 16, 1, team.size()) : 1;
  const Int width = round_up(ceil_div(columns, parts), kLanes), most = ceil_div(batch, shares);
  const Int left_step = staggered(depth), result_step = staggered(columns);
  const Scratch scratch(most * (left_step + result_step), team.size());
  const auto left_rows = multiples(most, left_step), result_rows = multiples(most, result_step);
  const auto left_columns = multiples(depth, 1);
  Team alone;
  Team &outer = shares > 1 ? team : alone, &inner = shares > 1 ? alone : team;
  outer.run(shares, [&](Int share, int member) {
    const Int first = batch * share / shares, count = batch * (share + 1) / shares - first;
    float *const left = scratch.data(member), *const result = left + most * left_step;
    const auto multiply_part = [&](Int part, int) {
      // A panel of this depth stays in L1 while all the rows pass over it.
      for (Int k = 0, j = part * width; k < depth; k += 256)
        multiply({count, std::min(width, columns - j), std::min<Int>(256, depth - k), left + k,
                  left_rows.data(), left_columns.data(),
                  weights.packed.data() + j * depth + k * kLanes, kLanes, depth * kLanes,
                  result + j, result_rows.data(), k > 0});
    };
    body(Rows{first, count, left, result, left_step, result_step},
         [&] { inner.run(ceil_div(columns, width), multiply_part); });
  });
}

// One step of one row: activates projected + recurrent into `gates`, and advances h and c.
void advance(Int units, const float* projected, const float* recurrent, float* gates, float* h,
             float* c) {
  const auto activate = [&](Int first, Int count, auto function) INLINE {
    each_vector(count, [&](Int j, int lanes) INLINE {
      const Vec sum = stream(projected + first + j, lanes) + load(recurrent + first + j, lanes);
      store(gates + first + j, function(sum), lanes);
    });
  };
  activate(0, 2 * units, [](Vec x) INLINE { return sigmoid(x); });
  activate(2 * units, units, [](Vec x) INLINE { return tanh(x); });
  activate(3 * units, units, [](Vec x) INLINE { return sigmoid(x); });
  each_vector(units, [&](Int j, int lanes) INLINE {
    const auto gate = [&](int which) INLINE { return load(gates + which * units + j, lanes); };
    const Vec cell = gate(1) * load(c + j, lanes) + gate(0) * gate(2);
    store(c + j, cell, lanes);
    store(h + j, gate(3) * tanh(cell), lanes);
  });
}

// One step of one row, backward: writes the gradient of the gates' inputs, and takes dc back.
void retreat(Int units, const float* gates, const float* c_before, const float* dy, const float* dh,
             float* dc, float* dgates) {
  each_vector(units, [&](Int j, int lanes) INLINE {
    const auto gate = [&](int which) INLINE { return load(gates + which * units + j, lanes); };
    const Vec i = gate(0), f = gate(1), g = gate(2), o = gate(3);
    const Vec before = load(c_before + j, lanes), squashed = tanh(f * before + i * g);
    const Vec dout = load(dy + j, lanes) + load(dh + j, lanes);
    const Vec dcell = load(dc + j, lanes) + dout * o * (1 - squashed * squashed);
    store(dgates + j, dcell * g * i * (1 - i), lanes);
    store(dgates + units + j, dcell * before * f * (1 - f), lanes);
    store(dgates + 2 * units + j, dcell * i * (1 - g * g), lanes);
    store(dgates + 3 * units + j, dout * squashed * o * (1 - o), lanes);
    store(dc + j, dcell * f, lanes);
  });
}

}  // namespace

// (projected inputs, hidden weights, h, c, mask)
//   -> (gates, ys, h, c, and if wanted the h and the c before each step)
// The gates may take the place of the projected inputs.
KERNEL(lstm) {
  const auto &in = call.inputs, &out = call.outputs;
  const Int batch = in[0].shape[0], steps = in[0].shape[1], units = in[2].channels();
  const float *const projected = in[0].data, *const mask = in[4].data;
  float *const gates = out[0].data, *const ys = out[1].data, *const cells = out[3].data;
  float *const h_before = out[4].data, *const c_before = out[5].data;
  std::copy_n(in[3].data, in[3].size, cells);
  const Weights weights(call.team, in[1].data, units, 4 * units, 4 * units, 1);
  each_share(call.team, batch, weights, [&](const Rows& rows, auto product) {
    for (Int r = 0; r < rows.count; ++r)
      std::copy_n(in[2].data + (rows.first + r) * units, units, rows.left + r * rows.left_step);
    for (Int t = 0; t < steps; ++t) {
      product();
      for (Int r = 0; r < rows.count; ++r) {
        const Int at = (rows.first + r) * steps + t;
        float *const h = rows.left + r * rows.left_step;
        float* const c = cells + (rows.first + r) * units;
        if (h_before) std::copy_n(h, units, h_before + at * units);
        if (c_before) std::copy_n(c, units, c_before + at * units);
        if (mask && !mask[at]) {
          std::fill_n(ys + at * units, units, 0.0f);
          continue;
        }
        advance(units, projected + at * 4 * units, rows.result + r * rows.result_step,
                gates + at * 4 * units, h, c);
        std::copy_n(h, units, ys + at * units);
      }
    }
    for (Int r = 0; r < rows.count; ++r)
      std::copy_n(rows.left + r * rows.left_step, units, out[2].data + (rows.first + r) * units);
  });
}

// (gates, hidden weights, c before each step, dys, dh, dc, mask) -> (dprojected, dh, dc)
// The first result may take the place of the gates.
KERNEL(lstm_gradient) {
  const auto &in = call.inputs, &out = call.outputs;
  const Int batch = in[0].shape[0], steps = in[0].shape[1], units = in[2].channels();
  const float *const gates = in[0].data, *const c_before = in[2].data, *const dys = in[3].data;
  const float* const mask = in[6].data;
  float *const dprojected = out[0].data, *const dh = out[1].data, *const dc = out[2].data;
  std::copy_n(in[4].data, in[4].size, dh);
  std::copy_n(in[5].data, in[5].size, dc);
  const Weights transposed(call.team, in[1].data, 4 * units, units, 1, 4 * units);
  each_share(call.team, batch, transposed, [&](const Rows& rows, auto product) {
    for (Int t = steps - 1; t >= 0; --t) {
      for (Int r = 0; r < rows.count; ++r) {
        const Int row = rows.first + r, at = row * steps + t;
        float* const dgates = rows.left + r * rows.left_step;
        if (mask && !mask[at])
          std::fill_n(dgates, 4 * units, 0.0f);
        else
          retreat(units, gates + at * 4 * units, c_before + at * units, dys + at * units,
                  dh + row * units, dc + row * units, dgates);
        std::copy_n(dgates, 4 * units, dprojected + at * 4 * units);
      }
      product();
      for (Int r = 0; r < rows.count; ++r)
        if (const Int row = rows.first + r; !mask || mask[row * steps + t])
          std::copy_n(rows.result + r * rows.result_step, units, dh + row * units);
    }
  });
}

}  // namespace singax
