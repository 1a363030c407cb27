#include "epilogue.h"

#include "columns.h"

namespace singax {

void Epilogue::activate(float* y, const Int* offsets, Int rows, Int columns) const {
  with_activation(activation, [=, own = *this](auto function) INLINE {
    for (Int row = 0; row < rows; ++row)
      each_vector(columns, [&, offset = offsets[row]](Int j, int lanes) INLINE {
        const Int at = offset + j;
        const Vec x = load(y + at, lanes);
        if (own.before) store(own.before + at, x, lanes);
        const Vec value = function(x).value;
        store(y + at, own.gate ? value * load(own.gate + at, lanes) : value, lanes);
      });
  });
}

// (dy, z, gate) -> (dz, dbias, dgate) for y = activation(z) * gate, where z includes the bias.
// With neither an activation nor a gate, z and dz are absent.
KERNEL(epilogue_gradient) {
  const float *const dy = call.inputs[0].data, *const z = call.inputs[1].data;
  const float* const gate = call.inputs[2].data;
  float *const dz = call.outputs[0].data, *const dgate = call.outputs[2].data;
  const Chunks chunks(call.inputs[0]);
  const Int ahead = chunks.ahead();
  with_activation(activation_of(call), [&](auto function) {
    const ColumnSums<1> sums(call.team, chunks, [=](Int, Int, int lanes) INLINE {
      return [=](Int at) INLINE {
        Vec gradient = stream(dy + at, lanes, ahead);
        if (!z) return std::array<Vec, 1>{gradient};
        const Vec input = stream(z + at, lanes, ahead);
        if (gate) {
          const Vec factor = stream(gate + at, lanes, ahead);
          store(dgate + at, gradient * function(input).value, lanes);
          gradient *= factor;
        }
        gradient = function.gradient(input, gradient);
        store(dz + at, gradient, lanes);
        return std::array<Vec, 1>{gradient};
      };
    });
    const std::vector<double> total = sums.total(0);
    std::copy(total.begin(), total.end(), call.outputs[1].data);
  });
}

}  // namespace singax
