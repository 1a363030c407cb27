// Convolution as a matrix product whose left factor, the patches, is read in place from the image.
// It covers every stride, dilation and number of groups.
#include <numeric>
#include <utility>

#include "core/matmul.h"
#include "window.h"

namespace singax {
namespace {

// The positions from `first` to `last` along an axis of `size`, and all of the axis.
struct Extent {
  Int size, before, padded;

  Extent(Int size, Int first, Int last)
      : size(size), before(std::max<Int>(0, -first)), padded(before + std::max(size, last + 1)) {}
};

// Images with a border of zeros. Unless the border is empty they are copied, a few at a time.
class Padded {
 public:
  // A part is small enough to stay in cache, and large enough to pay for a pass over the weights.
  Padded(const Array& images, Extent y, Extent x, Int weights)
      : pixel(images.channels()),
        row(x.padded * pixel),
        image(y.padded * row),
        images_(images),
        y_(y),
        x_(x),
        bare_(y.padded == y.size && x.padded == x.size),
        parts_(std::clamp<Int>(images.shape[0] * image / std::max<Int>(1 << 19, 4 * weights), 1,
                               images.shape[0])),
        copy_(bare_ ? 0 : ceil_div(images.shape[0], parts_) * image) {}

  // Calls body(first image, number of images, their first pixel) for each part of the batch.
  template <typename Body>
  void each_part(Team& team, Body body) const {
    const Int batch = images_.shape[0];
    if (bare_) return body(0, batch, images_.data);
    for (Int part = 0; part < parts_; ++part) {
      const Int first = batch * part / parts_, count = batch * (part + 1) / parts_ - first;
      team.split(count * y_.padded, row, [&](Int begin, Int end) {
        for (Int i = begin; i < end; ++i)
          copy_row(first + i / y_.padded, i % y_.padded - y_.before, copy_.data() + i * row);
      });
      body(first, count, copy_.data() + y_.before * row + x_.before * pixel);
    }
  }

  const Int pixel, row, image;  // Steps.

 private:
  void copy_row(Int n, Int i, float* to) const {
    const Int length = x_.size * pixel;
    float* const end = to + row;
    if (i >= 0 && i < y_.size)
      to = std::copy_n(images_.data + (n * y_.size + i) * length, length,
                       std::fill_n(to, x_.before * pixel, 0.0f));
    std::fill(to, end, 0.0f);
  }

  const Array& images_;
  const Extent y_, x_;
  const bool bare_;
  const Int parts_;
  Scratch copy_;
};

// The input as a matrix with a row for each output pixel and a column for each weight of a filter.
struct Patches {
  Patches(const Array& input, const Window& w, Int group_channels, Int weights)
      : w(w),
        images(input, reach(w.y), reach(w.x), weights),
        taps{{w.y.taps, w.y.dilation * images.row},
             {w.x.taps, w.x.dilation * images.pixel},
             {group_channels, 1}} {}

  // Calls body(first row, rows, data) for each part of the matrix.
  template <typename Body>
  void each_part(Team& team, Body body) const {
    images.each_part(team, [&](Int first, Int count, const float* data) {
      const Index pixels{{count, images.image},
                         {w.y.out, w.y.stride * images.row},
                         {w.x.out, w.x.stride * images.pixel}};
      body(first * w.y.out * w.x.out, pixels, data - w.y.pad * images.row - w.x.pad * images.pixel);
    });
  }

  static Extent reach(const Slide& s) { return {s.in, -s.pad, s.input(s.out - 1, s.taps - 1)}; }

  Window w;
  Padded images;
  Index taps;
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
  const Int groups = call.integer("groups"), filters = y.channels();
  const Int in = x.channels() / groups, out = filters / groups;
  const Patches patches(x, Window::of(call), in, weight.size);
  const Epilogue whole = conv_epilogue(call);
  const bool packed = call.integer("packed");
  patches.each_part(call.team, [&](Int first, const Index& pixels, const float* data) {
    const Epilogue epilogue = further(whole, first * filters);
    for (Int g = 0; g < groups; ++g)
      multiply(call.team,
               {data + g * in, pixels, patches.taps, weight.data + g * out,
                Index::flat(patches.taps.size(), filters), 1, y.data + first * filters + g * out,
                Index::flat(pixels.size(), filters), out, epilogue.from(g * out), false, packed});
  });
}

// (x, dy) -> dweight
KERNEL(direct_weight_gradient) {
  const Array &x = call.inputs[0], &dy = call.inputs[1], &dweight = call.outputs[0];
  const Int groups = call.integer("groups"), filters = dy.channels();
  const Int in = x.channels() / groups, out = filters / groups;
  const Patches patches(x, Window::of(call), in, dweight.size);
  patches.each_part(call.team, [&](Int first, const Index& pixels, const float* data) {
    for (Int g = 0; g < groups; ++g)
      multiply(call.team, {data + g * in, patches.taps, pixels, dy.data + first * filters + g * out,
                           Index::flat(pixels.size(), filters), 1, dweight.data + g * out,
                           Index::flat(dweight.rows(), filters), out, {}, first > 0});
  });
}

// (dy, weight, bias, residual) -> dx
KERNEL(direct_input_gradient) {
  const Array &dy = call.inputs[0], &weight = call.inputs[1], &dx = call.outputs[0];
  const Window w = Window::of(call);
  const Int groups = call.integer("groups"), pixel = dx.channels(), row = w.x.in * pixel;
  const Int in = pixel / groups, out = dy.channels() / groups, tap = in * dy.channels();
  const Padded padded(dy, Phase::reach(w.y), Phase::reach(w.x), weight.size);
  const Epilogue whole = conv_epilogue(call);
  padded.each_part(call.team, [&](Int first, Int count, const float* data) {
    for (Int i = 0; i < std::min(w.y.stride, w.y.in); ++i)
      for (Int j = 0; j < std::min(w.x.stride, w.x.in); ++j) {
        const Phase y(w.y, i), x(w.x, j);
        const Int corner = (first * w.y.in + i) * row + j * pixel;
        Product p;
        p.a_rows = {{count, padded.image}, {y.inputs, padded.row}, {x.inputs, padded.pixel}};
        p.a_columns = {
            {y.taps, y.output_step * padded.row}, {x.taps, x.output_step * padded.pixel}, {out, 1}};
        p.b_rows = {{y.taps, y.tap_step * w.x.taps * tap}, {x.taps, x.tap_step * tap}, {out, 1}};
        p.b_step = dy.channels();
        p.c_rows = {
            {count, w.y.in * row}, {y.inputs, w.y.stride * row}, {x.inputs, w.x.stride * pixel}};
        p.columns = in;
        for (Int g = 0; g < groups; ++g) {
          p.a = data + y.first_output * padded.row + x.first_output * padded.pixel + g * out;
          p.b = weight.data + (y.first_tap * w.x.taps + x.first_tap) * tap + g * out;
          p.c = dx.data + corner + g * in;
          p.epilogue = further(whole, corner).from(g * in);
          multiply(call.team, p);
        }
      }
  });
}

}  // namespace singax
