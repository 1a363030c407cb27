// Convolution with one filter for each channel.
//
// A strip of pixels along a row stays in registers, and each source pixel that is loaded serves all
// the taps that reach it. Any stride and dilation comes down to that, once the pixels and the taps
// are sorted by their remainders.
#include <numeric>

#include "stencil.h"

namespace singax {
namespace {

constexpr int kPixels = 8, kTaps = 7;  // With one source pixel, they fill 16 registers.

// Taps of which the `u`th links pixel i of a strip to its source i + u.
struct Segment {
  Int source, tap, taps;
  unsigned inside;  // A bit for each source that is needed, and is not padding.
};

struct Strip {
  Int first, pixels, begin, end;  // The last two delimit its segments.
};

// One row of the result, cut into strips. Positions and steps count floats.
struct Row {
  Row(const Slide& s, Direction direction, Int channels) {
    const bool forward = direction == Direction::forward;
    const Int common = std::gcd(s.stride, s.dilation), gap = s.stride / common;
    const Int out_step = s.dilation / common, in_step = out_step * s.stride;
    const Int size = forward ? s.out : s.in, sources = forward ? s.in : s.out;
    const Int phases = forward ? out_step : in_step, hop = forward ? in_step : out_step;
    step = phases * channels, source_step = hop * channels;
    tap_step = (forward ? gap : -gap) * channels;
    for (Int first = 0; first < size; ++first) {
      if (first / phases % kPixels) continue;
      const Int pixels = std::min<Int>(kPixels, ceil_div(size - first, phases));
      const Int begin = segments.size();
      for (Int passed = 0; passed < s.taps; ++passed) {
        const Int tap = forward ? passed : s.taps - 1 - passed;
        const Int distance = first - s.input(0, tap);
        if (passed / gap % kTaps || (!forward && distance % s.stride)) continue;
        const Int source = forward ? s.input(first, tap) : distance / s.stride;
        const Int taps = std::min<Int>(kTaps, ceil_div(s.taps - passed, gap));
        unsigned inside = 0;
        for (Int j = 0, at = source; j < pixels + taps - 1; ++j, at += hop)
          inside |= unsigned(at >= 0 && at < sources) << j;
        segments.push_back({source * channels, tap * channels, taps, inside});
      }
      strips.push_back({first * channels, pixels, begin, Int(segments.size())});
    }
  }

  Int step, source_step, tap_step;
  std::vector<Strip> strips;
  std::vector<Segment> segments;
};

// Calls body(taps) with the number as a constant.
template <int Taps = kTaps, typename Body>
INLINE inline void with_taps(Int taps, Body body) {
  if (Taps == 1 || taps == Taps) return body(std::integral_constant<int, Taps>{});
  if constexpr (Taps > 1) with_taps<Taps - 1>(taps, body);
}

// The strips of a whole batch, and the pixels of the call's first operand that they read.
struct Strips {
  const Window window;
  const float* const images;
  const Int channels;
  const Row row;
  const Links rows;
  const Int count, width, source_width;

  Strips(const Call& call, Direction direction)
      : window(Window::of(call)),
        images(call.inputs[0].data),
        channels(call.inputs[0].channels()),
        row(window.x, direction, channels),
        rows(window.y, direction),
        count(window.batch * rows.size * row.strips.size()),
        width((direction == Direction::forward ? window.x.out : window.x.in) * channels),
        source_width(call.inputs[0].size / (window.batch * rows.sources)) {}

  // A strip in the row `y` of its image, at `offset` in the result.
  struct Place : Strip {
    Int image, y, offset;
  };

  Place operator[](Int index) const {
    const Int line = index / row.strips.size();
    const Strip& strip = row.strips[index % row.strips.size()];
    return {strip, line / rows.size, line % rows.size, line * width + strip.first};
  }

  // For each segment in each row of the filter, calls body(taps, offset in the filter, each_term).
  // each_term(term) calls term(pixel, tap, source) for the vector of channels that starts at `c`.
  template <typename Body>
  INLINE void each_segment(const Place& place, Int c, int lanes, Body body) const {
    const Link *const first = rows.begin(place.y), *const last = rows.end(place.y);
    const Int filter_row = window.x.taps * channels, step = row.source_step;
    for (Int index = place.begin; index < place.end && first < last; ++index) {
      const Segment segment = row.segments[index];
      const Int corner = place.image * rows.sources * source_width + segment.source + c;
      const Int lowest = std::max(first->source, last[-1].source);
      for (Int down = 0; down < rows.source_step; ++down)
        UNROLL for (int i = 0; i < kPixels; ++i)
          prefetch(images, corner + (lowest + 1 + down) * source_width + i * step);
      with_taps(segment.taps, [&](auto taps) INLINE {
        for (const Link* link = first; link < last; ++link)
          body(taps, link->tap * filter_row + segment.tap + c, [&](auto term) INLINE {
            const float* const images = opaque(this->images);
            Int at = corner + link->source * source_width;
            unsigned inside = segment.inside;
            asm volatile("" : "+r"(inside));  // Or each bit is hoisted, to the stack.
            UNROLL for (int j = 0; j < kPixels + taps.value - 1; ++j, at += step) {
              asm("" : "+r"(at));
              if (__builtin_expect(!(inside >> j & 1), 0)) continue;
              const Vec source = load(images + at, lanes);
              UNROLL for (int u = 0; u < taps.value; ++u)
                if (j >= u && j - u < kPixels) term(j - u, u, source);
            }
          });
      });
    }
  }
};

void convolve(const Call& call, Direction direction) {
  const Strips strips(call, direction);
  const float* const weight = call.inputs[1].data;
  float* const y = call.outputs[0].data;
  const Int step = strips.row.step, tap_step = strips.row.tap_step;
  const Epilogue epilogue = conv_epilogue(call);
  call.team.split(strips.count, kPixels * strips.channels, [=, &strips](Int begin, Int end) {
    for (Int index = begin; index < end; ++index) {
      const Strips::Place place = strips[index];
      each_vector(strips.channels, [&](Int c, int lanes) INLINE {
        Vec sum[kPixels] = {};
        strips.each_segment(place, c, lanes, [&](auto taps, Int at, auto each_term) INLINE {
          Vec factor[taps];
          UNROLL for (int u = 0; u < taps.value; ++u)
            factor[u] = load(weight + at + u * tap_step, lanes);
          each_term([&](int i, int u, Vec source) INLINE { sum[i] += source * factor[u]; });
        });
        UNROLL for (int i = 0; i < kPixels; ++i) {
          const Int at = place.offset + i * step + c;
          prefetch(y, at + strips.width);
          if (i < place.pixels)
            store(y + at, epilogue.begin(sum[i], c, at, lanes), lanes);
        }
      });
      if (epilogue.simple()) continue;
      Int offsets[kPixels];
      for (int i = 0; i < kPixels; ++i) offsets[i] = place.offset + i * step;
      epilogue.activate(y, offsets, place.pixels, strips.channels);
    }
  });
}

}  // namespace

// (x, weight, bias, residual) -> y
KERNEL(depthwise_conv) { convolve(call, Direction::forward); }

// (dy, weight, bias, residual) -> dx
KERNEL(depthwise_input_gradient) { convolve(call, Direction::backward); }

// (x, dy) -> dweight
KERNEL(depthwise_weight_gradient) {
  const Array &dy = call.inputs[1], &dweight = call.outputs[0];
  const Strips strips(call, Direction::forward);
  const Int step = strips.row.step, tap_step = strips.row.tap_step;
  // Each part of the strips has a sum of its own, so small images are split by channel instead.
  const Int parts = std::clamp<Int>(dy.size / std::max<Int>(16384, 16 * dweight.size), 1,
                                    std::min<Int>(strips.count, 32));
  const Int slice = round_up(ceil_div(strips.channels, ceil_div(2 * call.team.size(), parts)), 64);
  const Int slices = ceil_div(strips.channels, slice);
  const Scratch sums(dweight.size, parts);
  call.team.run(parts * slices, [&, step, tap_step, dy](Int task, int) {
    const Int part = task / slices, first = task % slices * slice;
    const Int channels = std::min(slice, strips.channels - first);
    float* const total = sums.data(part);
    for (Int at = first; at < dweight.size; at += strips.channels)
      std::fill_n(total + at, channels, 0.0f);
    const Int end = strips.count * (part + 1) / parts;
    for (Int index = strips.count * part / parts; index < end; ++index) {
      const Strips::Place place = strips[index];
      each_vector(channels, [&](Int j, int lanes) INLINE {
        const Int c = first + j;
        Vec gradient[kPixels];
        UNROLL for (int i = 0; i < kPixels; ++i) {
          const Int at = place.offset + i * step + c;
          prefetch(dy.data, at + strips.width);
          gradient[i] = i < place.pixels ? load(dy.data + at, lanes) : Vec{};
        }
        strips.each_segment(place, c, lanes, [&](auto taps, Int at, auto each_term) INLINE {
          Vec sum[taps] = {};
          each_term([&](int i, int u, Vec source) INLINE { sum[u] += source * gradient[i]; });
          UNROLL for (int u = 0; u < taps.value; ++u, at += tap_step)
            store(total + at, load(total + at, lanes) + sum[u], lanes);
        });
      });
    }
  });
  sums.sum(call.team, parts);
  std::copy_n(sums.data(), dweight.size, dweight.data);
}

}  // namespace singax
