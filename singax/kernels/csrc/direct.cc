// Convolution as a matrix product whose left factor, the patches, is read in place from the image.
// It covers every stride, dilation and number of groups.
#include <cstring>
#include <numeric>
#include <utility>

#include "matmul.h"
#include "window.h"

namespace singax {
namespace {

// The positions from `first` to `last` along an axis of `size`, and all of the axis.
struct Extent {
  Int size, before, padded;

  Extent(Int size, Int first, Int last)
      : size(size), before(std::max<Int>(0, -first)), padded(before + std::max(size, last + 1)) {}
};

// Images with a border of zeros: a copy, unless the border is empty.
class Padded {
 public:
  Padded(Team& team, const Array& images, Extent y, Extent x)
      : pixel(images.channels()),
        row(x.padded * pixel),
        image(y.padded * row),
        copy_(y.padded == y.size && x.padded == x.size ? 0 : images.shape[0] * image),
        origin_(images.data) {
    if (y.padded == y.size && x.padded == x.size) return;
    origin_ = copy_.data() + y.before * row + x.before * pixel;
    team.split(images.shape[0] * y.padded, row, [&](Int begin, Int end) {
      std::memset(copy_.data() + begin * row, 0, (end - begin) * row * sizeof(float));
      for (Int line = begin; line < end; ++line) {
        const Int n = line / y.padded, i = line % y.padded - y.before, length = x.size * pixel;
        if (i >= 0 && i < y.size)
          std::copy_n(images.data + (n * y.size + i) * length, length,
                      copy_.data() + line * row + x.before * pixel);
      }
    });
  }

  const float* at(Int y, Int x) const { return origin_ + y * row + x * pixel; }

  const Int pixel, row, image;  // Steps.

 private:
  Scratch copy_;
  const float* origin_;
};

// The input as a matrix with a row for each output pixel and a column for each weight of a filter.
struct Patches {
  Patches(Team& team, const Array& input, const Window& w, Int group_channels)
      : images(team, input, reach(w.y), reach(w.x)),
        data(images.at(-w.y.pad, -w.x.pad)),
        pixels{{w.batch, images.image},
               {w.y.out, w.y.stride * images.row},
               {w.x.out, w.x.stride * images.pixel}},
        taps{{w.y.taps, w.y.dilation * images.row},
             {w.x.taps, w.x.dilation * images.pixel},
             {group_channels, 1}} {}

  static Extent reach(const Slide& s) { return {s.in, -s.pad, s.input(s.out - 1, s.taps - 1)}; }

  Padded images;
  const float* data;
  Index pixels, taps;
};

// The inputs first, first + stride, ... are all reached by the same taps, so their gradient is a
// convolution of stride 1 with those taps alone.
struct Phase {
  Int inputs, taps = 0, first_tap = 0, first_output = 0, tap_step, output_step;

  Phase(const Slide& s, Int first)
      : inputs(ceil_div(s.in - first, s.stride)),
        tap_step(s.stride / std::gcd(s.stride, s.dilation)),
        output_step(-tap_step * s.dilation / s.stride) {
    for (Int tap = s.taps - 1; tap >= 0; --tap) {
      const Int distance = first + s.pad - tap * s.dilation;
      if (distance % s.stride == 0) ++taps, first_tap = tap, first_output = distance / s.stride;
    }
  }

  static Extent reach(const Slide& s) {
    return {s.out, (s.pad - (s.taps - 1) * s.dilation) / s.stride, (s.in - 1 + s.pad) / s.stride};
  }
};

// The epilogue of a result that starts `floats` on, at the first channel of another pixel.
Epilogue further(Epilogue epilogue, Int floats) {
  const float* const bias = std::exchange(epilogue.bias, nullptr);
  epilogue = epilogue.from(floats);
  epilogue.bias = bias;
  return epilogue;
}

}  // namespace

// (x, weight, bias, residual) -> y. With one group, the weight may come from `pack_matrix`.
KERNEL(direct_conv) {
  const Array &x = call.inputs[0], &weight = call.inputs[1], &y = call.outputs[0];
  const Int groups = call.integer("groups"), in = x.channels() / groups;
  const Int out = y.channels() / groups;
  const Patches patches(call.team, x, Window::of(call), in);
  for (Int g = 0; g < groups; ++g)
    multiply(call.team,
             {patches.data + g * in, patches.pixels, patches.taps, weight.data + g * out,
              Index::flat(weight.rows(), y.channels()), 1, y.data + g * out,
              Index::flat(y.rows(), y.channels()), out, conv_epilogue(call).from(g * out),
              false, call.integer("packed") != 0});
}

// (x, dy) -> dweight
KERNEL(direct_weight_gradient) {
  const Array &x = call.inputs[0], &dy = call.inputs[1], &dweight = call.outputs[0];
  const Int in = dweight.shape[dweight.rank - 2];
  const Int groups = x.channels() / in, out = dy.channels() / groups;
  const Patches patches(call.team, x, Window::of(call), in);
  for (Int g = 0; g < groups; ++g)
    multiply(call.team, {patches.data + g * in, patches.taps, patches.pixels, dy.data + g * out,
                         Index::flat(dy.rows(), dy.channels()), 1, dweight.data + g * out,
                         Index::flat(dweight.rows(), dy.channels()), out});
}

// (dy, weight, bias, residual) -> dx
KERNEL(direct_input_gradient) {
  const Array &dy = call.inputs[0], &weight = call.inputs[1], &dx = call.outputs[0];
  const Window w = Window::of(call);
  const Int in = weight.shape[weight.rank - 2];
  const Int groups = dx.channels() / in, out = dy.channels() / groups;
  const Int tap = in * dy.channels(), pixel = dx.channels(), row = w.x.in * pixel;
  const Padded padded(call.team, dy, Phase::reach(w.y), Phase::reach(w.x));
  for (Int i = 0; i < std::min(w.y.stride, w.y.in); ++i)
    for (Int j = 0; j < std::min(w.x.stride, w.x.in); ++j) {
      const Phase y(w.y, i), x(w.x, j);
      Product p;
      p.a_rows = {{w.batch, padded.image}, {y.inputs, padded.row}, {x.inputs, padded.pixel}};
      p.a_columns = {
          {y.taps, y.output_step * padded.row}, {x.taps, x.output_step * padded.pixel}, {out, 1}};
      p.b_rows = {{y.taps, y.tap_step * w.x.taps * tap}, {x.taps, x.tap_step * tap}, {out, 1}};
      p.b_step = dy.channels();
      p.c_rows = {
          {w.batch, w.y.in * row}, {y.inputs, w.y.stride * row}, {x.inputs, w.x.stride * pixel}};
      p.columns = in;
      for (Int g = 0; g < groups; ++g) {
        p.a = padded.at(y.first_output, x.first_output) + g * out;
        p.b = weight.data + (y.first_tap * w.x.taps + x.first_tap) * tap + g * out;
        p.c = dx.data + i * row + j * pixel + g * in;
        p.epilogue = further(conv_epilogue(call), i * row + j * pixel).from(g * in);
        multiply(call.team, p);
      }
    }
}

}  // namespace singax
