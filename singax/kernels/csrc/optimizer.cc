// SGD and Adam, with gradient clipping and weight decay, in one pass over all parameters.
#include <cmath>
#include <numeric>

#include "core/call.h"

namespace singax {
namespace {

constexpr Int kChunk = 16384;

// Part of one parameter `w`, of its moments, which may be absent, and of its gradient.
struct Chunk {
  float *w, *m, *v;
  const float* g;
  Int size;
  float lr_mult, decay;
};

// In the order of `Settings` in operations/optimizer.py.
struct Settings {
  float rate, apply, clip_norm, decoupled, beta1, rest1, beta2, rest2, eps, scale1, scale2;
  float nesterov;
};

INLINE inline Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

double squared_norm(const Chunk& chunk) {
  Vec sums[4] = {};
  each_group(chunk.size, [&](auto group) INLINE {
    UNROLL for (int v = 0; v < group.size; ++v)
      sums[v] += group.load(chunk.g, v) * group.load(chunk.g, v);
  });
  double total = 0;
  for (const Vec& sum : sums)
    for (int i = 0; i < kLanes; ++i) total += sum[i];
  return total;
}

void update(const Chunk c, const Settings s, float clip) {
  const float step = s.rate * c.lr_mult;
  each_vector(c.size, [&](Int i, int lanes) INLINE {
    const Vec w = load(c.w + i, lanes);
    Vec g = clip * load(c.g + i, lanes);
    if (c.decay && !s.decoupled) g += c.decay * w;
    Vec direction = g;
    if (c.m) {
      const Vec m = s.beta1 * load(c.m + i, lanes) + s.rest1 * g;
      store(c.m + i, m, lanes);
      direction = s.nesterov ? g + s.beta1 * m : m;
    }
    if (c.v) {
      const Vec v = s.beta2 * load(c.v + i, lanes) + s.rest2 * (g * g);
      store(c.v + i, v, lanes);
      direction = s.scale1 * direction / (sqrt(s.scale2 * v) + s.eps);
    }
    if (c.decay && s.decoupled) direction += c.decay * w;
    if (s.apply) store(c.w + i, w - step * direction, lanes);
  });
}

}  // namespace

// (parameters..., moments..., gradients..., [parameters, 2] of lr_mult and decay, settings)
//   -> (parameters..., moments..., the gradients' norm before clipping), in place.
// Each parameter has no moment, one or two.
KERNEL(optimizer_step) {
  const Array& table = call.inputs.end()[-2];
  const Settings settings = *reinterpret_cast<const Settings*>(call.inputs.back().data);
  const Int count = table.rows(), results = call.outputs.size() - 1;
  std::vector<Chunk> chunks;
  for (Int p = 0; p < count; ++p)
    for (Int at = 0, size = call.outputs[p].size; at < size; at += kChunk) {
      const auto part = [&](Int i) { return i < results ? call.outputs[i].data + at : nullptr; };
      chunks.push_back({part(p), part(count + p), part(2 * count + p),
                        call.inputs[results + p].data + at, std::min(kChunk, size - at),
                        table.data[2 * p], table.data[2 * p + 1]});
    }
  std::vector<double> squares(chunks.size());
  const auto norm = [&] { return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0)); };
  const float limit = settings.clip_norm;
  if (limit) call.team.run(chunks.size(), [&](Int i, int) { squares[i] = squared_norm(chunks[i]); });
  const float clip = !limit || norm() < limit ? 1 : limit / norm();
  call.team.run(chunks.size(), [&](Int i, int) {
    update(chunks[i], settings, clip);
    if (!limit) squares[i] = squared_norm(chunks[i]);  // while the chunk is in the cache
  });
  call.outputs.back().data[0] = norm();
}

}  // namespace singax
