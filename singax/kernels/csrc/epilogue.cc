// The gradient of relu(x + bias), in one pass.
#include "columns.h"

namespace singax {

// (dy, y if there was a relu) -> (dx if there was a relu, dbias)
void epilogue_gradient(const Call& call) {
  const float *const dy = call.inputs[0].data, *const y = call.inputs[1].data;
  float* const dx = call.outputs[0].data;
  const ColumnSums<1> sums(call.team, Chunks(call.inputs[0]), [=](Int, Int, int lanes) INLINE {
    return [=](Int at) INLINE {
      Vec gradient = stream(dy + at, lanes);
      if (y) {
        gradient = stream(y + at, lanes) > 0 ? gradient : Vec{};
        store(dx + at, gradient, lanes);
      }
      return std::array<Vec, 1>{gradient};
    };
  });
  const std::vector<double> total = sums.total(0);
  std::copy(total.begin(), total.end(), call.outputs[1].data);
}

}  // namespace singax
