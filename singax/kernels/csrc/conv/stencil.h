// Windows that treat each channel alone: pooling, and the rows of a depthwise convolution.
//
// Forward and backward are the same loop. Each pixel of the result gathers from the pixels that a
// tap links it to, so no two threads write to one place and padding needs no copy.
#pragma once

#include "window.h"

namespace singax {

constexpr int kMaxTaps = 256;

enum class Direction { forward, backward };

struct Link {
  Int source, tap;
};

// Along one axis of the result, the positions and taps that reach each position.
class Links {
 public:
  // Positions `step` apart that the same taps reach, from sources `source_step` apart.
  struct Run {
    Int first, count;
  };

  Links(const Slide& s, Direction direction)
      : size(direction == Direction::forward ? s.out : s.in),
        sources(direction == Direction::forward ? s.in : s.out),
        step(direction == Direction::forward ? 1 : s.stride),
        source_step(s.stride / step),
        starts_{0} {
    for (Int at = 0; at < size; ++at) {
      for (Int tap = 0; tap < s.taps; ++tap) {
        const Int reach = direction == Direction::forward ? s.input(at, tap) : at - s.input(0, tap);
        if (reach >= 0 && reach % step == 0 && reach / step < sources)
          links_.push_back({reach / step, tap});
      }
      starts_.push_back(links_.size());
    }
    const auto same_tap = [](Link a, Link b) { return a.tap == b.tap; };
    for (Int phase = 0; phase < step; ++phase)
      for (Int at = phase; at < size; at += step)
        if (at > phase &&
            std::equal(begin(at), end(at), begin(at - step), end(at - step), same_tap))
          ++runs.back().count;
        else
          runs.push_back({at, 1});
  }

  const Link* begin(Int at) const { return links_.data() + starts_[at]; }
  const Link* end(Int at) const { return links_.data() + starts_[at + 1]; }

  const Int size, sources, step, source_step;
  std::vector<Run> runs;

 private:
  std::vector<Link> links_;
  std::vector<Int> starts_;
};

// One pixel of the result. Pixels are numbered through the whole batch.
struct Pixel {
  Int index, shift;
  const Link *first, *last;

  // Calls body(source pixel, tap), in the order of the taps.
  template <typename Body>
  INLINE void each_link(Body body) const {
    for (const Link* link = first; link < last; ++link) body(link->source + shift, link->tap);
  }
};

// Calls body(pixel, group of channels) for all of the call's first result. Its first operand is
// what the links lead to.
template <typename Body>
void each_pixel(const Call& call, Direction direction, Body body) {
  const Window w = Window::of(call);
  const Links y(w.y, direction), x(w.x, direction);
  const Int channels = call.outputs[0].channels();
  const float *const source = call.inputs[0].data, *const result = call.outputs[0].data;
  const Int source_ahead = y.source_step * x.sources * channels, ahead = x.size * channels;
  call.team.split(w.batch * y.size, x.size * channels, [&, body](Int begin, Int end) {
    Link links[kMaxTaps];
    for (Int line = begin; line < end; ++line) {
      const Int image = line / y.size * y.sources, i = line % y.size;
      for (const Links::Run run : x.runs) {
        Link* last = links;
        for (const Link* row = y.begin(i); row < y.end(i); ++row)
          for (const Link* column = x.begin(run.first); column < x.end(run.first); ++column)
            *last++ = {(image + row->source) * x.sources + column->source,
                       row->tap * w.x.taps + column->tap};
        const Int newest = last > links ? std::max(links[0].source, last[-1].source) : 0;
        each_group(channels, [&](auto group) INLINE {
          Pixel pixel{line * x.size + run.first, 0, links, last};
          for (Int n = 0; n < run.count; ++n, pixel.index += x.step, pixel.shift += x.source_step) {
            UNROLL for (int v = 0; v < group.size; v += 16 / kLanes) {
              prefetch(source, (newest + pixel.shift) * channels + group.at(v) + source_ahead);
              prefetch(result, pixel.index * channels + group.at(v) + ahead);
            }
            body(pixel, group);
          }
        });
      }
    }
  });
}

// Vector v of a group of channels becomes finish(sum, pixel, group, v), where `sum` adds up
// term(source, tap, group, v) over the pixel's links.
template <typename Term, typename Finish>
void sum_links(const Call& call, Direction direction, Term term, Finish finish) {
  float* const result = call.outputs[0].data;
  const Int channels = call.outputs[0].channels();
  each_pixel(call, direction, [=](const Pixel& pixel, auto group) INLINE {
    Vec sum[group.size] = {};
    pixel.each_link([&](Int source, Int tap) INLINE {
      UNROLL for (int v = 0; v < group.size; ++v) sum[v] += term(source, tap, group, v);
    });
    UNROLL for (int v = 0; v < group.size; ++v)
      group.store(result + pixel.index * channels, v, finish(sum[v], pixel.index, group, v));
  });
}

template <typename Term>
void sum_links(const Call& call, Direction direction, Term term) {
  sum_links(call, direction, term, [](Vec sum, Int, auto, int) INLINE { return sum; });
}

}  // namespace singax
