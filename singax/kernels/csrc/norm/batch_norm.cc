// Batch normalisation: two passes forward and two backward. Each pass is a kernel, so that a sum
// over devices fits between them.
#include "normalize.h"

namespace singax {
namespace {

// For the operands (x, moments, scale, bias, ...).
Normalization normalization(const Call& call) {
  const auto& in = call.inputs;
  const Affine affine(in[0].channels(), in[1].data, in[2].data, in[3].data, call.real("eps"));
  return {call.team, Chunks(in[0]), in[0].data, affine, activation_of(call)};
}

}  // namespace

// (x) -> moments
KERNEL(moments) {
  column_moments(call.team, Chunks(call.inputs[0]), call.inputs[0].data, call.outputs[0].data);
}

// (x, moments, scale, bias, residual) -> y
KERNEL(normalize) { normalization(call).forward(call.inputs[4].data, call.outputs[0].data); }

// (x, moments, scale, bias, dy, added) -> (rows dbias and dscale, dz)
KERNEL(normalize_sums) {
  normalization(call).gradient_sums(call.inputs[4].data, call.inputs[5].data, call.outputs[1].data,
                                    call.outputs[0].data);
}

// (x, moments, scale, bias, dz, sums averaged over the devices) -> dx
KERNEL(normalize_gradient) {
  const Int channels = call.inputs[0].channels(), rows = call.inputs[0].rows();
  const float *const scale = call.inputs[2].data, *const sums = call.inputs[5].data;
  std::vector<float> means(2 * channels);
  for (Int row : {Int{0}, channels})
    for (Int c = 0; c < channels; ++c) means[row + c] = sums[row + c] / rows * scale[c];
  normalization(call).input_gradient(call.inputs[4].data, means.data(), call.outputs[0].data);
}

}  // namespace singax
