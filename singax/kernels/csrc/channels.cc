// Scaling by channel, and the sums that its gradient and global average pooling need.
#include "core/columns.h"

namespace singax {

// (a, b) -> the sum of a * b, or of a alone, over the rows of each example or of the whole batch
KERNEL(channel_sums) {
  const Array &a = call.inputs[0], &b = call.inputs[1], &out = call.outputs[0];
  const Chunks chunks(a.rows() / out.rows(), a.channels());
  const Int size = chunks.rows * chunks.channels, ahead = chunks.ahead();
  each_example(call.team, out.rows(), chunks, [&](Team& team, Int n) {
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

// (x, a factor for each channel of each example) -> y
KERNEL(scale_channels) {
  const Array &x = call.inputs[0], &factors = call.inputs[1];
  const Int channels = x.channels(), rows = x.rows() / x.shape[0];
  call.team.split(x.rows(), channels, [&](Int begin, Int end) {
    for (Int row = begin; row < end;) {
      const Int n = row / rows, last = std::min(end, (n + 1) * rows);
      for (const float* const factor = example(factors, n); row < last; ++row) {
        const float* const from = x.data + row * channels;
        float* const to = call.outputs[0].data + row * channels;
        each_vector(channels, [=](Int c, int lanes) INLINE {
          store(to + c, stream(from + c, lanes) * load(factor + c, lanes), lanes);
        });
      }
    }
  });
}

}  // namespace singax
