// Layer norm and RMS norm of sum = dropout(x) + residual, where both of those steps are optional.
//
// A row's statistics are a centre near its mean, the mean's offset from it, and the inverse of its
// standard deviation. Rows go through each stage a band at a time: the band stays in cache, and
// one row's additions across lanes overlap with the next row's loads.
#include <cmath>
#include <cstring>

#include "core/columns.h"

namespace singax {
namespace {

constexpr int kBand = 8;

// x where the first `lanes` booleans at `flags` are true, and otherwise 0.
INLINE inline Vec where(const bool* flags, Vec x, int lanes) {
  std::uint8_t bytes[16] = {};
  if (lanes == kLanes) std::memcpy(bytes, flags, kLanes);
  else std::copy_n(flags, lanes, bytes);
#if defined(__AVX512F__)
  const Ints wide = Ints(_mm512_maskz_cvtepu8_epi32(-1, _mm_loadu_si128((const __m128i*)bytes)));
#elif defined(__AVX2__)
  const Ints wide = Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
#else
  Ints wide{};
  for (int i = 0; i < kLanes; ++i) wide[i] = bytes[i];
#endif
  return wide != 0 ? x : Vec{};
}

// x in the first `lanes` lanes, and 0 in the rest.
INLINE inline Vec leading(Vec x, int lanes) {
  return lanes == kLanes ? x : numbers(0) < lanes ? x : Vec{};
}

struct Statistics {
  float centre, offset, precision;

  INLINE Vec normalised(Vec x) const { return (x - centre - offset) * precision; }
};

// What the two directions share, for the operands (x or sum, scale, kept, valid, ...).
struct Rows {
  explicit Rows(const Call& call)
      : width(call.inputs[0].channels()),
        band(std::clamp<Int>(2048 / width, 1, kBand)),
        scale(call.inputs[1].data),
        kept(reinterpret_cast<const bool*>(call.inputs[2].data)),
        valid(reinterpret_cast<const bool*>(call.inputs[3].data)),
        boost(1 / (1 - call.real("rate"))),
        centred(call.integer("centred")) {}

  bool is_padding(Int row) const { return valid && !valid[row]; }

  INLINE Vec dropout(Vec x, Int at, int lanes) const {
    return kept ? where(kept + at, x * boost, lanes) : x;
  }

  Int width, band;
  const float* scale;
  const bool *kept, *valid;
  float boost;
  bool centred;
};

struct Forward : Rows {
  const float *x, *bias, *residual;
  float *y, *sum;  // Without dropout and a residual, `sum` is x and is not written.
  Statistics* saved;
  float eps;

  // Writes the row's sum, and returns its rough mean.
  INLINE float add(Int start) const {
    Vec total{};
    each_vector(width, [&](Int c, int lanes) INLINE {
      Vec value = dropout(stream(x + start + c, lanes), start + c, lanes);
      if (residual) value += stream(residual + start + c, lanes);
      if (kept || residual) store(sum + start + c, value, lanes);
      total += value;
    });
    return centred ? sum_of_lanes(total) / width : 0;
  }

  INLINE Statistics measure(Int start, float centre) const {
    Vec first{}, second{};
    each_vector(width, [&](Int c, int lanes) INLINE {
      const Vec distance = leading(load(sum + start + c, lanes) - centre, lanes);
      first += distance;
      second += distance * distance;
    });
    const float offset = centred ? sum_of_lanes(first) / width : 0;
    const float variance = sum_of_lanes(second) / width - offset * offset;
    return {centre, offset, 1 / std::sqrt((variance < 0 ? 0 : variance) + eps)};
  }

  INLINE void write(Int start, Statistics row) const {
    each_vector(width, [&](Int c, int lanes) INLINE {
      const Vec value = row.normalised(load(sum + start + c, lanes));
      prefetch(y + start + c, 1024);
      store(y + start + c, value * load(scale + c, lanes) + load(bias + c, lanes), lanes);
    });
  }

  INLINE void run(Int first, Int count) const {
    Statistics rows[kBand];
    for (Int i = 0; i < count; ++i) rows[i].centre = add((first + i) * width);
    for (Int i = 0; i < count; ++i) rows[i] = measure((first + i) * width, rows[i].centre);
    for (Int i = 0; i < count; ++i) {
      if (saved) saved[first + i] = rows[i];
      if (is_padding(first + i)) std::copy_n(bias, width, y + (first + i) * width);
      else write((first + i) * width, rows[i]);
    }
  }
};

struct Backward : Rows {
  const float *sum, *dy, *skipped;
  const Statistics* saved;
  float *dsum, *dx;

  // Of dy * scale, and of that times the normalised row.
  struct Means {
    float plain, weighted;
  };

  // Also adds the row's share to dbias and dscale, which are padded to whole vectors.
  INLINE Means measure(Int row, float* dbias, float* dscale) const {
    const Int start = row * width;
    const Statistics statistics = saved[row];
    const bool padding = is_padding(row);
    Vec plain{}, weighted{};
    each_vector(width, [&](Int c, int lanes) INLINE {
      const Vec gradient = stream(dy + start + c, lanes);
      store(dbias + c, load(dbias + c) + gradient);
      if (padding) return;
      const Vec value = leading(statistics.normalised(stream(sum + start + c, lanes)), lanes);
      const Vec factor = load(scale + c, lanes), product = gradient * value;
      store(dscale + c, load(dscale + c) + product);
      plain += gradient * factor;
      weighted += product * factor;
    });
    return {centred ? sum_of_lanes(plain) / width : 0, sum_of_lanes(weighted) / width};
  }

  INLINE void write(Int row, Means means) const {
    const Statistics statistics = saved[row];
    const bool padding = is_padding(row);
    each_vector(width, [&](Int c, int lanes) INLINE {
      const Int at = row * width + c;
      Vec gradient = load(dy + at, lanes) * load(scale + c, lanes) - means.plain;
      gradient -= statistics.normalised(load(sum + at, lanes)) * means.weighted;
      gradient = padding ? Vec{} : gradient * statistics.precision;
      if (skipped) gradient += stream(skipped + at, lanes);
      store(dsum + at, gradient, lanes);
      if (dx) store(dx + at, dropout(gradient, at, lanes), lanes);
    });
  }
};

}  // namespace

// (x, scale, kept, valid, bias, residual) -> (y, sum, statistics)
KERNEL(layer_norm) {
  const auto &in = call.inputs, &out = call.outputs;
  float* sum = out[1].data;
  if (!sum) sum = in[2].data || in[5].data ? out[0].data : in[0].data;  // y holds it meanwhile.
  const Forward shared{Rows(call), in[0].data, in[4].data, in[5].data, out[0].data, sum,
                       reinterpret_cast<Statistics*>(out[2].data), float(call.real("eps"))};
  call.team.split(in[0].rows(), shared.width, [&](Int begin, Int end) {
    const Forward pass = shared;  // A local copy stays in registers.
    for (Int row = begin; row < end; row += pass.band)
      pass.run(row, std::min(pass.band, end - row));
  });
}

// (sum, scale, kept, valid, statistics, dy, skipped) -> (dsum, dx, dbias, dscale)
//
// `skipped` is the gradient that the sum's other readers give. Without dropout, dx is absent.
KERNEL(layer_norm_gradient) {
  const auto &in = call.inputs, &out = call.outputs;
  const Backward shared{Rows(call), in[0].data, in[5].data, in[6].data,
                        reinterpret_cast<const Statistics*>(in[4].data), out[0].data, out[1].data};
  const Chunks chunks(in[0]);
  const Int padded = round_up(shared.width, 16);
  const Scratch sums(2 * padded, chunks.count);
  call.team.run(chunks.count, [&](Int chunk, int) {
    const Backward pass = shared;
    float *const dbias = sums.data(chunk), *const dscale = dbias + padded;
    std::fill_n(dbias, 2 * padded, 0.0f);
    const Int end = chunk * chunks.step + chunks.size(chunk);
    for (Int first = chunk * chunks.step; first < end; first += pass.band) {
      const Int count = std::min(pass.band, end - first);
      Backward::Means means[kBand];
      for (Int i = 0; i < count; ++i) means[i] = pass.measure(first + i, dbias, dscale);
      for (Int i = 0; i < count; ++i) pass.write(first + i, means[i]);
    }
  });
  sums.sum(call.team, chunks.count);
  std::copy_n(sums.data(), shared.width, out[2].data);
  std::copy_n(sums.data() + padded, shared.width, out[3].data);
}

}  // namespace singax
