// Convolution with one filter for each channel.
#include "stencil.h"

namespace singax {
namespace {

// A pixel of the first operand times a tap of the second.
auto weighted(const Call& call) {
  const float *const images = call.inputs[0].data, *const weight = call.inputs[1].data;
  const Int channels = call.inputs[0].channels();
  return [=](Int source, Int tap, auto group, int v) INLINE {
    return group.load(images + source * channels, v) * group.load(weight + tap * channels, v);
  };
}

// sums += x * dy over `count` pixels, which in x lie `step` floats apart.
INLINE inline void correlate(const float* x, Int step, const float* dy, Int count, Int channels,
                             float* sums) {
  each_group(channels, [&](auto group) INLINE {
    Vec sum[group.size] = {};
    for (Int j = 0; j < count; ++j)
      UNROLL for (int v = 0; v < group.size; ++v)
        sum[v] += group.load(x + j * step, v) * group.load(dy + j * channels, v);
    UNROLL for (int v = 0; v < group.size; ++v) group.store(sums, v, group.load(sums, v) + sum[v]);
  });
}

}  // namespace

// (x, weight, bias, residual) -> y
KERNEL(depthwise_conv) {
  const Epilogue epilogue = conv_epilogue(call);
  const Int channels = call.inputs[0].channels();
  sum_links(call, Direction::forward, weighted(call),
            [=](Vec sum, Int pixel, auto group, int v) INLINE {
              return epilogue(sum, group.at(v), pixel * channels + group.at(v), group.lanes(v));
            });
}

// (dy, weight) -> dx
KERNEL(depthwise_input_gradient) {
  sum_links(call, Direction::backward, weighted(call));
}

// (x, dy) -> dweight
KERNEL(depthwise_weight_gradient) {
  const Array &x = call.inputs[0], &dy = call.inputs[1], &dweight = call.outputs[0];
  const Window w = Window::of(call);
  const Links rows(w.y, Direction::forward);
  const Int channels = x.channels(), lines = w.batch * w.y.out;
  const Int parts = std::clamp<Int>(dy.size / 16384, 1, std::min<Int>(lines, 32));
  const Scratch sums(dweight.size, parts);
  // The outputs for which each tap falls inside the image.
  std::vector<std::pair<Int, Int>> spans(w.x.taps);
  for (Int tap = 0; tap < w.x.taps; ++tap) {
    auto& [first, end] = spans[tap] = {0, w.x.out};
    while (first < end && w.x.input(first, tap) < 0) ++first;
    while (first < end && w.x.input(end - 1, tap) >= w.x.in) --end;
  }
  call.team.run(parts, [&](Int part, int) {
    std::fill_n(sums.data(part), dweight.size, 0.0f);
    for (Int line = lines * part / parts; line < lines * (part + 1) / parts; ++line)
      for (const Link* row = rows.begin(line % w.y.out); row < rows.end(line % w.y.out); ++row) {
        const Int source = (line / w.y.out * w.y.in + row->source) * w.x.in;
        for (Int tap = 0; tap < w.x.taps; ++tap)
          if (const auto [first, end] = spans[tap]; first < end)
            correlate(x.data + (source + w.x.input(first, tap)) * channels, w.x.stride * channels,
                      dy.data + (line * w.x.out + first) * channels, end - first, channels,
                      sums.data(part) + (row->tap * w.x.taps + tap) * channels);
      }
  });
  sums.sum(call.team, parts);
  std::copy_n(sums.data(), dweight.size, dweight.data);
}

}  // namespace singax
