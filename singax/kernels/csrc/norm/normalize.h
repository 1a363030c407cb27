// The passes that batch norm and group norm are made of, each over one matrix with a column for
// each channel: y = activation((x - mean) / sqrt(variance + eps) * scale + bias + residual).
//
// Moments are three rows: a centre near the mean, the mean's offset from it, and the variance. With
// the mean in one float, a small spread around a large mean would come out shifted.
#pragma once

#include "core/activation.h"
#include "core/columns.h"

namespace singax {

// The normalisation as (x - centre) * gain + shift.
struct Affine {
  Affine(Int channels, const float* moments, const float* scale, const float* bias, float eps);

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

// Writes the moments of each column.
void column_moments(Team& team, const Chunks& chunks, const float* x, float* moments);

struct Normalization {
  Team& team;
  Chunks chunks;
  const float* x;
  Affine affine;
  Activation activation;

  void forward(const float* residual, float* y) const;

  // Writes two rows of `sums`: the gradients of the bias and of the scale. If `dz` is given, it
  // receives the gradient of the activation's input; it may be dy.
  //
  // That input is computed again from x. After a residual that takes `added`: for a relu the output
  // y, which the next layer keeps anyway, and otherwise the residual.
  void gradient_sums(const float* dy, const float* added, float* dz, float* sums) const;

  // Writes dx, which may be x or dz. The two rows of `means` are those of dz * scale and of
  // dz * scale * normalised x, over the values that share the channel's moments. Of the activations
  // this takes only a relu, for which dz may be dy.
  void input_gradient(const float* dz, const float* means, float* dx) const;
};

}  // namespace singax
