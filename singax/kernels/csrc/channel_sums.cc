// The sums of global average pooling, and of the gradient of a factor for each channel.
#include "columns.h"

namespace singax {

// (a, b) -> the sum of a * b, or of a alone, over the rows of each example or of the whole batch
KERNEL(channel_sums) {
  const Array &a = call.inputs[0], &b = call.inputs[1], &out = call.outputs[0];
  const Chunks chunks(a.rows() / out.rows(), a.channels());
  const Int size = chunks.rows * chunks.channels, ahead = chunks.ahead();
  each_example(call.team, out.rows(), size, [&](Team& team, Int n) {
    const float* const first = a.data + n * size;
    const float* const second = b.data ? b.data + n * size : nullptr;
    const ColumnSums<1> sums(team, chunks, [=](Int, Int, int lanes) INLINE {
      return [=](Int at) INLINE {
        const Vec value = stream(first + at, lanes, ahead);
        return std::array<Vec, 1>{second ? value * stream(second + at, lanes, ahead) : value};
      };
    });
    const std::vector<double> total = sums.total(0);
    std::copy(total.begin(), total.end(), out.data + n * chunks.channels);
  });
}

}  // namespace singax
