#include "normalize.h"

#include <cmath>

namespace singax {

Affine::Affine(Int channels, const float* moments, const float* scale, const float* bias, float eps)
    : centre(moments),
      offset(moments + channels),
      precision(channels),
      gain(channels),
      shift(channels) {
  for (Int c = 0; c < channels; ++c) precision[c] = 1 / std::sqrt(moments[2 * channels + c] + eps);
  for (Int c = 0; c < channels; ++c) gain[c] = scale[c] * precision[c];
  for (Int c = 0; c < channels; ++c) shift[c] = bias[c] - offset[c] * gain[c];
}

void column_moments(Team& team, const Chunks& chunks, const float* x, float* moments) {
  const Int channels = chunks.channels, chunk_size = chunks.step * channels, ahead = chunks.ahead();
  // Measured from the chunk's first row, the squares do not drown the variance.
  const ColumnSums<2> sums(team, chunks, [=](Int chunk, Int c, int lanes) INLINE {
    return [=, pivot = load(x + chunk * chunk_size + c, lanes)](Int at) INLINE {
      const Vec distance = stream(x + at, lanes, ahead) - pivot;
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
  for (Int c = 0; c < channels; ++c) {
    const double distance = first[c] / chunks.rows, mean = x[c] + distance;
    const double variance = second[c] / chunks.rows - distance * distance;
    moments[c] = mean;
    moments[channels + c] = mean - moments[c];
    moments[2 * channels + c] = variance < 0 ? 0 : variance;
  }
}

void Normalization::forward(const float* residual, float* y) const {
  with_activation(activation, [&](auto function) {
    team.run(chunks.count, [&](Int chunk, int) {
      const Int channels = chunks.channels, ahead = chunks.ahead();
      chunks.each_band(chunk, [=, x = x](Int c, int lanes, Int begin, Int end) INLINE {
        const auto apply = affine.at(c, lanes);
        for (Int at = begin; at < end; at += channels) {
          Vec value = apply(stream(x + at, lanes, ahead));
          if (residual) value += stream(residual + at, lanes, ahead);
          prefetch(y + at, ahead);
          store(y + at, function(value).value, lanes);
        }
      });
    });
  });
}

void Normalization::gradient_sums(const float* dy, const float* added, float* dz,
                                  float* out) const {
  const Int ahead = chunks.ahead();
  std::vector<double> plain, weighted;
  with_activation(activation, [&](auto function) {
    const ColumnSums<2> sums(team, chunks, [=, x = x](Int, Int c, int lanes) INLINE {
      return [=, apply = affine.at(c, lanes)](Int at) INLINE {
        const Vec value = stream(x + at, lanes, ahead);
        Vec input = apply(value);
        if (added) {
          const Vec other = stream(added + at, lanes, ahead);
          input = decltype(function)::kind == Activation::kRelu ? other : input + other;
        }
        const Vec gradient = function.gradient(input, stream(dy + at, lanes, ahead));
        if (dz) store(dz + at, gradient, lanes);
        return std::array<Vec, 2>{gradient, gradient * (value - apply.centre)};
      };
    });
    plain = sums.total(0), weighted = sums.total(1);
  });
  for (Int c = 0; c < chunks.channels; ++c) {
    out[c] = plain[c];
    out[chunks.channels + c] = (weighted[c] - affine.offset[c] * plain[c]) * affine.precision[c];
  }
}

void Normalization::input_gradient(const float* dz, const float* means, float* dx) const {
  const Int channels = chunks.channels, ahead = chunks.ahead();
  const bool rectify = activation == Activation::kRelu;
  // dx = dz * gain - (x - centre) * slope - level
  std::vector<float> slopes(channels), levels(channels);
  for (Int c = 0; c < channels; ++c) {
    slopes[c] = means[channels + c] * affine.precision[c] * affine.precision[c];
    levels[c] = means[c] * affine.precision[c] - affine.offset[c] * slopes[c];
  }
  team.run(chunks.count, [&](Int chunk, int) {
    chunks.each_band(chunk, [=, &slopes, &levels, x = x](Int c, int lanes, Int begin,
                                                         Int end) INLINE {
      const auto apply = affine.at(c, lanes);
      const Vec slope = load(&slopes[c], lanes), level = load(&levels[c], lanes);
      for (Int at = begin; at < end; at += channels) {
        const Vec value = stream(x + at, lanes, ahead);
        Vec gradient = stream(dz + at, lanes, ahead);
        if (rectify) gradient = apply(value) > 0 ? gradient : Vec{};
        store(dx + at, gradient * apply.gain - ((value - apply.centre) * slope + level), lanes);
      }
    });
  });
}

}  // namespace singax
