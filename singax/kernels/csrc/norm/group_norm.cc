// Group normalisation. All passes over one example follow each other, while it is in cache.
#include <numeric>

#include "normalize.h"

namespace singax {
namespace {

// Replaces the moments of each channel with those of its group of `size` channels.
void pool_moments(float* moments, Int channels, Int size) {
  for (float* centre = moments; centre < moments + channels; centre += size) {
    float *const offset = centre + channels, *const variance = offset + channels;
    double first = 0, second = 0;
    for (Int c = 0; c < size; ++c) {
      const double distance = double(centre[c]) - centre[0] + offset[c];
      first += distance / size;
      second += (variance[c] + distance * distance) / size;
    }
    const double mean = centre[0] + first, spread = second - first * first;
    std::fill_n(centre, size, float(mean));
    std::fill_n(offset, size, float(mean - centre[0]));
    std::fill_n(variance, size, spread < 0 ? 0 : float(spread));
  }
}

}  // namespace

// (x, scale, bias, residual) -> (y, the moments of each example)
KERNEL(group_norm) {
  const auto &in = call.inputs, &out = call.outputs;
  const Chunks chunks = Chunks::of_example(in[0]);
  const Int channels = chunks.channels, size = channels / call.integer("groups");
  const float eps = call.real("eps");
  const Activation activation = activation_of(call);
  each_example(call.team, in[0].shape[0], chunks, [&](Team& team, Int n) {
    const float* const x = example(in[0], n);
    float* const moments = example(out[1], n);
    column_moments(team, chunks, x, moments);
    pool_moments(moments, channels, size);
    Normalization{team, chunks, x, {channels, moments, in[1].data, in[2].data, eps}, activation}
        .forward(example(in[3], n), example(out[0], n));
  });
}

// (x, moments, scale, bias, dy, added) -> (dx, rows dbias and dscale, dresidual)
KERNEL(group_norm_gradient) {
  const auto &in = call.inputs, &out = call.outputs;
  const Chunks chunks = Chunks::of_example(in[0]);
  const Int examples = in[0].shape[0], channels = chunks.channels;
  const Int size = channels / call.integer("groups");
  const float eps = call.real("eps"), *const scale = in[2].data;
  const Activation activation = activation_of(call);
  const Scratch sums(2 * channels, examples);
  std::fill(sums.data(), sums.data(examples), 0.0f);
  each_example(call.team, in[0].shape[0], chunks, [&](Team& team, Int n) {
    const Affine affine(channels, example(in[1], n), scale, in[3].data, eps);
    Normalization norm{team, chunks, example(in[0], n), affine, activation};
    float *const dx = example(out[0], n), *const dz = out[2].data ? example(out[2], n) : dx;
    norm.gradient_sums(example(in[4], n), example(in[5], n), dz, sums.data(n));
    std::vector<float> means(2 * channels);
    for (Int at = 0; at < 2 * channels; at += size) {
      const float* const group = sums.data(n) + at;
      const double total = std::inner_product(group, group + size, scale + at % channels, 0.0);
      std::fill_n(&means[at], size, float(total / (chunks.rows * size)));
    }
    norm.activation = Activation::kNone;
    norm.input_gradient(dz, means.data(), dx);
  });
  sums.sum(call.team, examples);
  std::copy_n(sums.data(), 2 * channels, out[1].data);
}

}  // namespace singax
