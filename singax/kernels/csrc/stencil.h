// Windows that treat each channel alone: pooling and depthwise convolution.
//
// Forward and backward are the same loop. Each pixel of the result gathers from the pixels that a
// tap links it to, so no two threads write to one place and padding needs no copy.
#pragma once

#include "window.h"

namespace singax {

// For each position along one axis of the result, the positions and taps that reach it, in the
// order of the taps.
class Links {
 public:
  struct Link {
    Int source, tap;
  };
  struct List {
    const Link *first, *last;
    const Link* begin() const { return first; }
    const Link* end() const { return last; }
  };

  Links(const Slide& s, bool backward)
      : size(backward ? s.in : s.out), sources(backward ? s.out : s.in), starts_{0} {
    for (Int at = 0; at < size; ++at) {
      for (Int tap = 0; tap < s.taps; ++tap) {
        const Int source = backward ? (at - s.input(0, tap)) / s.stride : s.input(at, tap);
        if (source >= 0 && source < sources && (!backward || s.input(source, tap) == at))
          links_.push_back({source, tap});
      }
      starts_.push_back(links_.size());
    }
  }

  List operator[](Int at) const {
    return {links_.data() + starts_[at], links_.data() + starts_[at + 1]};
  }

  const Int size, sources;

 private:
  std::vector<Link> links_;
  std::vector<Int> starts_;
};

// One pixel of the result. Pixels are numbered through the whole batch.
struct Pixel {
  Int index, first_source;
  Links::List rows, columns;
  Int source_width, taps_across;

  // Calls body(source pixel, tap).
  template <typename Body>
  INLINE void each_link(Body body) const {
    for (const auto& y : rows)
      for (const auto& x : columns)
        body(first_source + y.source * source_width + x.source, y.tap * taps_across + x.tap);
  }
};

enum class Direction { forward, backward };

// Calls body(pixel, group of channels) for all of the call's first result.
template <typename Body>
void each_pixel(const Call& call, Direction direction, Body body) {
  const Window w = Window::of(call);
  const bool backward = direction == Direction::backward;
  const Links y(w.y, backward), x(w.x, backward);
  const Int channels = call.outputs[0].channels();
  call.team.split(w.batch * y.size, x.size * channels, [&](Int begin, Int end) {
    for (Int line = begin; line < end; ++line) {
      Pixel pixel{line * x.size, line / y.size * y.sources * x.sources, y[line % y.size], {},
                  x.sources, w.x.taps};
      for (Int j = 0; j < x.size; ++j, ++pixel.index) {
        pixel.columns = x[j];
        each_group(channels, [&](auto group) INLINE { body(pixel, group); });
      }
    }
  });
}

// result[pixel] = finish(the sum over the pixel's links of term(source, tap)), vector by vector.
template <typename Term, typename Finish>
void sum_links(const Call& call, Direction direction, Term term, Finish finish) {
  float* const result = call.outputs[0].data;
  const Int channels = call.outputs[0].channels();
  each_pixel(call, direction, [=](const Pixel& pixel, auto group) INLINE {
    Vec sum[group.size] = {};
    pixel.each_link([&](Int source, Int tap) INLINE {
      UNROLL for (int v = 0; v < group.size; ++v)
        sum[v] += term(source, tap, group.at(v), group.lanes(v));
    });
    UNROLL for (int v = 0; v < group.size; ++v)
      group.store(result + pixel.index * channels, v,
                  finish(sum[v], pixel.index, group.at(v), group.lanes(v)));
  });
}

template <typename Term>
void sum_links(const Call& call, Direction direction, Term term) {
  sum_links(call, direction, term, [](Vec sum, Int, Int, int) INLINE { return sum; });
}

}  // namespace singax
