// What follows a product or a convolution while its result is still in cache.
#pragma once

#include "activation.h"

namespace singax {

// y = activation(x + bias + residual) * gate, each part optional. The bias is by channel, and the
// other arrays are laid out as y is.
struct Epilogue {
  const float* bias = nullptr;
  const float* residual = nullptr;
  Activation activation = Activation::kNone;
  float* before = nullptr;  // Receives the activation's input, for the backward pass.
  const float* gate = nullptr;

  // Whether it is short enough to run in a kernel's registers: two sums and a relu at most.
  bool simple() const { return activation <= Activation::kRelu && !before && !gate; }

  // The part that runs in registers, for the vector that starts at `channel`, at `offset` in y.
  // Unless the epilogue is simple, `activate` must follow.
  INLINE Vec begin(Vec x, Int channel, Int offset, int lanes) const {
    if (bias) x += load(bias + channel, lanes);
    if (residual) x += load(residual + offset, lanes);
    return activation == Activation::kRelu && simple() ? relu(x) : x;
  }

  // The part after the sums, in place for the rows at y + offsets[i].
  void activate(float* y, const Int* offsets, Int rows, Int columns) const;

  // For a result that starts further along.
  Epilogue from(Int channel) const {
    const auto moved = [=](auto* data) { return data ? data + channel : nullptr; };
    return {moved(bias), moved(residual), activation, moved(before), moved(gate)};
  }
};

}  // namespace singax
