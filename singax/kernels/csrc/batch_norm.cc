// Batch normalisation with an optional residual and relu: two passes forward and two backward.
// Each pass is a kernel, so that a sum over devices fits between them.
//
// Moments are three rows: a centre near the mean, the mean's offset from it, and the variance. With
// the mean in one float, a small spread around a large mean would come out shifted.
#include <cmath>

#include "columns.h"

namespace singax {
namespace {

// y = (x - centre) * gain + shift, for the operands (x, moments, scale, bias).
struct Affine {
  explicit Affine(const Call& call) : centre(call.inputs[1].data) {
    const Int channels = call.inputs[0].channels();
    const float *scale = call.inputs[2].data, *bias = call.inputs[3].data;
    const float eps = call.real("eps");
    offset = centre + channels;
    for (auto* row : {&precision, &gain, &shift}) row->resize(channels);
    for (Int c = 0; c < channels; ++c) {
      precision[c] = 1 / std::sqrt(centre[2 * channels + c] + eps);
      gain[c] = scale[c] * precision[c];
      shift[c] = bias[c] - offset[c] * gain[c];
    }
  }

  struct Vectors {
    Vec centre, gain, shift;

    INLINE Vec operator()(Vec x) const { return (x - centre) * gain + shift; }
  };

  INLINE Vectors at(Int c, int lanes) const {
    return {load(centre + c, lanes), load(&gain[c], lanes), load(&shift[c], lanes)};
  }

  const float *centre, *offset;
  std::vector<float> precision, gain, shift;
};

}  // namespace

// (x) -> moments
KERNEL(moments) {
  const float* const x = call.inputs[0].data;
  const Chunks chunks(call.inputs[0]);
  const Int channels = chunks.channels, chunk_size = chunks.step * channels;
  // Measured from the chunk's first row, the squares do not drown the variance.
  const ColumnSums<2> sums(call.team, chunks, [=](Int chunk, Int c, int lanes) INLINE {
    return [=, pivot = load(x + chunk * chunk_size + c, lanes)](Int at) INLINE {
      const Vec distance = stream(x + at, lanes) - pivot;
      return std::array<Vec, 2>{distance, distance * distance};
    };
  });
  // The same sums, all measured from the very first row.
  std::vector<double> first(channels), second(channels);
  for (Int chunk = 0; chunk < chunks.count; ++chunk) {
    const double count = chunks.size(chunk);
    for (Int c = 0; c < channels; ++c) {
      const double move = double(x[chunk * chunk_size + c]) - x[c], sum = sums.of(chunk, 0)[c];
      first[c] += sum + count * move;
      second[c] += sums.of(chunk, 1)[c] + move * (2 * sum + count * move);
    }
  }
  float* const out = call.outputs[0].data;
  for (Int c = 0; c < channels; ++c) {
    const double distance = first[c] / chunks.rows, mean = x[c] + distance;
    const double variance = second[c] / chunks.rows - distance * distance;
    out[c] = mean;
    out[channels + c] = mean - out[c];
    out[2 * channels + c] = variance < 0 ? 0 : variance;
  }
}

// (x, moments, scale, bias, residual) -> y
KERNEL(normalize) {
  const float *const x = call.inputs[0].data, *const residual = call.inputs[4].data;
  float* const y = call.outputs[0].data;
  const bool rectify = call.integer("relu");
  const Affine affine(call);
  const Chunks chunks(call.inputs[0]);
  call.team.run(chunks.count, [&](Int chunk, int) {
    chunks.each_band(chunk, [=, &affine](Int c, int lanes, Int begin, Int end) INLINE {
      const auto apply = affine.at(c, lanes);
      for (Int at = begin; at < end; at += chunks.channels) {
        Vec value = apply(stream(x + at, lanes));
        if (residual) value += stream(residual + at, lanes);
        prefetch(y + at, 1024);
        store(y + at, rectify ? relu(value) : value, lanes);
      }
    });
  });
}

// (x, moments, scale, bias, dy, y) -> (rows dbias and dscale, dy behind the relu)
//
// Where a relu follows the normalisation directly, the attribute `relu` has it computed again,
// which is cheaper than reading y. After a residual, y is given and the second result is written.
KERNEL(normalize_sums) {
  const float *const x = call.inputs[0].data, *const dy = call.inputs[4].data;
  const float* const y = call.inputs[5].data;
  float *const out = call.outputs[0].data, *const passed = call.outputs[1].data;
  const bool rectify = call.integer("relu");
  const Affine affine(call);
  const Chunks chunks(call.inputs[0]);
  const ColumnSums<2> sums(call.team, chunks, [=, &affine](Int, Int c, int lanes) INLINE {
    return [=, apply = affine.at(c, lanes)](Int at) INLINE {
      const Vec value = stream(x + at, lanes);
      Vec gradient = stream(dy + at, lanes);
      if (rectify) gradient = apply(value) > 0 ? gradient : Vec{};
      if (y) {
        gradient = stream(y + at, lanes) > 0 ? gradient : Vec{};
        store(passed + at, gradient, lanes);
      }
      return std::array<Vec, 2>{gradient, gradient * (value - apply.centre)};
    };
  });
  const std::vector<double> plain = sums.total(0), weighted = sums.total(1);
  for (Int c = 0; c < chunks.channels; ++c) {
    out[c] = plain[c];
    out[chunks.channels + c] = (weighted[c] - affine.offset[c] * plain[c]) * affine.precision[c];
  }
}

// (x, moments, scale, bias, dy, sums averaged over the devices) -> dx
KERNEL(normalize_gradient) {
  const float *const x = call.inputs[0].data, *const dy = call.inputs[4].data;
  const float* const sums = call.inputs[5].data;
  float* const dx = call.outputs[0].data;
  const bool rectify = call.integer("relu");
  const Affine affine(call);
  const Chunks chunks(call.inputs[0]);
  // dx = (dy - (x - centre) * slope - level) * gain
  std::vector<float> slopes(chunks.channels), levels(chunks.channels);
  for (Int c = 0; c < chunks.channels; ++c) {
    slopes[c] = sums[chunks.channels + c] / chunks.rows * affine.precision[c];
    levels[c] = sums[c] / chunks.rows - affine.offset[c] * slopes[c];
  }
  call.team.run(chunks.count, [&](Int chunk, int) {
    chunks.each_band(chunk, [&, x, dy, dx, rectify](Int c, int lanes, Int begin, Int end) INLINE {
      const auto apply = affine.at(c, lanes);
      const Vec slope = load(&slopes[c], lanes), level = load(&levels[c], lanes);
      for (Int at = begin; at < end; at += chunks.channels) {
        const Vec value = stream(x + at, lanes);
        Vec gradient = stream(dy + at, lanes);
        if (rectify) gradient = apply(value) > 0 ? gradient : Vec{};
        store(dx + at, (gradient - (value - apply.centre) * slope - level) * apply.gain, lanes);
      }
    });
  });
}

}  // namespace singax
