// Max and average pooling.
#include <cstring>
#include <limits>

#include "stencil.h"

namespace singax {
namespace {

// The winning tap of each window takes one byte. Its rows are padded to whole vectors.
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

INLINE inline void store_taps(std::uint8_t* to, Ints taps) {
  const Bytes bytes = __builtin_convertvector(taps, Bytes);
  std::memcpy(to, &bytes, kLanes);
}

INLINE inline Ints load_taps(const std::uint8_t* from) {
  Ints taps;
  UNROLL for (int i = 0; i < kLanes; ++i) taps[i] = from[i];
  return taps;
}

}  // namespace

// (x) -> (y, winning taps if wanted). The first of equal maxima wins, and NaN beats any number.
KERNEL(max_pool) {
  const float* const x = call.inputs[0].data;
  float* const y = call.outputs[0].data;
  auto* const winners = reinterpret_cast<std::uint8_t*>(call.outputs[1].data);
  const Int channels = call.outputs[0].channels(), padded = call.outputs[1].channels();
  each_pixel(call, Direction::forward, [=](const Pixel& pixel, auto group) INLINE {
    Vec best[group.size];
    Ints winner[group.size] = {};
    UNROLL for (Vec& lowest : best) lowest = splat(-std::numeric_limits<float>::infinity());
    pixel.each_link([&](Int source, Int tap) INLINE {
      UNROLL for (int v = 0; v < group.size; ++v) {
        const Vec value = group.load(x + source * channels, v);
        const Ints wins = (value > best[v]) | (value != value);
        best[v] = wins ? value : best[v];
        winner[v] = wins ? Ints{} + int(tap) : winner[v];
      }
    });
    UNROLL for (int v = 0; v < group.size; ++v) {
      group.store(y + pixel.index * channels, v, best[v]);
      if (winners) store_taps(winners + pixel.index * padded + group.at(v), winner[v]);
    }
  });
}

// (dy, winning taps) -> dx
KERNEL(max_pool_gradient) {
  const float* const dy = call.inputs[0].data;
  const auto* const winners = reinterpret_cast<const std::uint8_t*>(call.inputs[1].data);
  const Int channels = call.inputs[0].channels(), padded = call.inputs[1].channels();
  sum_links(call, Direction::backward, [=](Int source, Int tap, auto group, int v) INLINE {
    const Ints won = load_taps(winners + source * padded + group.at(v)) == int(tap);
    return Vec(won & Ints(group.load(dy + source * channels, v)));
  });
}

// (x, one over each output pixel's divisor) -> y
KERNEL(avg_pool) {
  const float *const x = call.inputs[0].data, *const shares = call.inputs[1].data;
  const Int channels = call.inputs[0].channels();
  sum_links(
      call, Direction::forward,
      [=](Int source, Int, auto group, int v) INLINE {
        return group.load(x + source * channels, v);
      },
      [=](Vec sum, Int pixel, auto, int) INLINE { return sum * shares[pixel]; });
}

// (dy, one over each output pixel's divisor) -> dx
KERNEL(avg_pool_gradient) {
  const float *const dy = call.inputs[0].data, *const shares = call.inputs[1].data;
  const Int channels = call.inputs[0].channels();
  sum_links(call, Direction::backward, [=](Int source, Int, auto group, int v) INLINE {
    return group.load(dy + source * channels, v) * shares[source];
  });
}

}  // namespace singax
