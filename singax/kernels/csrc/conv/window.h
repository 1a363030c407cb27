// The geometry of a window that slides over channels-last images.
#pragma once

#include "core/epilogue.h"

namespace singax {

// Along one axis, tap t of output o lies on input o * stride + t * dilation - pad.
struct Slide {
  Int in, out, taps, stride, dilation, pad;

  Int input(Int output, Int tap) const { return output * stride + tap * dilation - pad; }
};

struct Window {
  Int batch;
  Slide y, x;

  // The first operand of every windowed kernel is a batch of images.
  static Window of(const Call& call) {
    const auto slide = [&](const char* name) {
      const Int* v = call.integers(name);
      return Slide{v[0], v[1], v[2], v[3], v[4], v[5]};
    };
    return {call.inputs[0].shape[0], slide("vertical"), slide("horizontal")};
  }
};

// A convolution is (x, weight, bias, residual) -> (y, the activation's input if it is wanted). So
// is its input gradient, since that is also the forward pass of a transposed convolution.
inline Epilogue conv_epilogue(const Call& call) {
  return {call.inputs[2].data, call.inputs[3].data, activation_of(call), call.outputs[1].data};
}

}  // namespace singax
