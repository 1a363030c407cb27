// What a kernel is given. The Python side has checked the shapes.
#pragma once

#include <vector>

#include "team.h"

namespace singax {

// A dense, row-major array. An absent operand is an empty one, and its data is null.
struct Array {
  float* data;
  const Int* shape;
  Int rank, size;

  Int channels() const { return shape[rank - 1]; }
  Int rows() const { return size / channels(); }
};

struct Call {
  struct Attributes;  // XLA's, which only ffi.cc knows.

  std::vector<Array> inputs, outputs;
  const Attributes& attributes;
  Team& team;

  Int integer(const char* name) const;
  double real(const char* name) const;
  const Int* integers(const char* name) const;
};

// What follows a product or a convolution: relu(x + bias + residual), each part optional.
struct Epilogue {
  const float* bias = nullptr;      // By channel.
  const float* residual = nullptr;  // Laid out as the result is.
  bool relu = false;

  // For the vector that starts at `channel`, at `offset` in the result.
  INLINE Vec operator()(Vec x, Int channel, Int offset, int lanes) const {
    if (bias) x += load(bias + channel, lanes);
    if (residual) x += load(residual + offset, lanes);
    return relu ? singax::relu(x) : x;
  }

  // For a result that starts further along.
  Epilogue from(Int channel) const {
    return {bias ? bias + channel : nullptr, residual ? residual + channel : nullptr, relu};
  }
};

// The kernels. Each is described where it is defined.
#define SINGAX_KERNELS(X)                                                   \
  X(matmul) X(epilogue_gradient)                                            \
  X(direct_conv) X(direct_input_gradient) X(direct_weight_gradient)         \
  X(winograd_conv) X(winograd_input_gradient) X(winograd_weight_gradient)   \
  X(depthwise_conv) X(depthwise_input_gradient) X(depthwise_weight_gradient) \
  X(max_pool) X(max_pool_gradient) X(avg_pool) X(avg_pool_gradient)         \
  X(moments) X(normalize) X(normalize_sums) X(normalize_gradient)           \
  X(lstm) X(lstm_gradient)

#define SINGAX_DECLARE(name) void name(const Call& call);
SINGAX_KERNELS(SINGAX_DECLARE)

}  // namespace singax
