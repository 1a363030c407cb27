// Winograd convolution, for square filters of stride 1.
//
// The output is cut into tiles. Transformed, a tile and a filter meet in one multiplication per
// point, so the convolution is one matrix product per point: tiles by channels, times channels by
// filters. Tiles go through in batches small enough for the transformed values to stay in cache.
#include <stdexcept>

#include "block.h"
#include "toom_cook.h"
#include "window.h"

namespace singax {
namespace {

// Images, and where the first tile starts in them.
struct Images {
  float* data;
  Int height, width, channels, top = 0, left = 0;

  static Images of(const Array& a, Int pad_y = 0, Int pad_x = 0) {
    return {a.data, a.shape[1], a.shape[2], a.shape[3], -pad_y, -pad_x};
  }
};

// The layout of transformed values: a matrix for each point, with rows padded to whole vectors.
struct Planes {
  Int row, plane;

  Planes(Int rows, Int channels) : row(round_up(channels, kLanes)), plane(staggered(rows * row)) {}
};

// The filters, as the forward pass or the input gradient sees them.
struct Filters {
  const float* data;
  Int in, out, tap_step, in_step, out_step;
};

template <int Tile, int Taps>
class Winograd {
  static constexpr int kSize = Tile + Taps - 1, kPoints = kSize * kSize;
  using Points = ToomCook<kSize>;
  using Spread = typename Points::Spread;
  template <int Terms>
  using Evaluate = typename Points::template Evaluate<Terms>;
  template <int Terms>
  using Collect = typename Points::template EvaluateTransposed<Terms>;

 public:
  Winograd(Int batch, Images x, Images y)
      : x_(x),
        y_(y),
        down_(ceil_div(y.height, Tile)),
        across_(ceil_div(y.width, Tile)),
        tiles_(batch * down_ * across_),
        zeros_(kSize * std::max(x.channels, y.channels)) {}

  void convolve(Team& team, const Filters& filters, const Epilogue& epilogue) const {
    const Planes u(filters.in, filters.out);
    const Scratch transformed(kPoints * u.plane);
    transform_filters(team, filters, u, transformed.data());

    // Large filters come from beyond L2 for each batch, and need more tiles to make up for it.
    const Int batch = std::min(tiles_, (u.plane > 4096 ? 4 : 2) * kStrip);
    const Int batches = ceil_div(tiles_, batch);
    const bool many = batches >= 4 * team.size();
    const Planes v(batch, x_.channels), m(batch, y_.channels);
    const Scratch scratch(kPoints * (v.plane + m.plane), many ? team.size() : 1);
    const auto v_rows = multiples(batch, v.row), m_rows = multiples(batch, m.row);
    const auto channels = multiples(x_.channels, 1);
    Team alone;
    Team &outer = many ? team : alone, &inner = many ? alone : team;
    outer.run(batches, [&](Int index, int member) {
      const Int first = index * batch, count = std::min(batch, tiles_ - first);
      float *inputs = scratch.data(member), *products = inputs + kPoints * v.plane;
      gather<Spread>(inner, x_, first, count, v, inputs);
      inner.run(kPoints, [&](Int point, int) {
        multiply({count, m.row, x_.channels, inputs + point * v.plane, v_rows.data(),
                  channels.data(), transformed.data() + point * u.plane, kLanes,
                  x_.channels * kLanes, products + point * m.plane, m_rows.data()});
      });
      scatter(inner, products, m, first, count, epilogue);
    });
  }

  // Here y holds the output's gradient. The sum over tiles is taken before the last transform.
  void weight_gradient(Team& team, float* dweight) const {
    const Planes u(x_.channels, y_.channels);
    // Small sums are split into parts that each stay in one thread's cache. The split depends on
    // the shapes alone, and so does the result.
    const bool small = u.plane < 2048;
    const Int batch = std::min<Int>(tiles_, small ? 32 : 128), batches = ceil_div(tiles_, batch);
    const Int parts = small && batches >= 8 ? std::min<Int>(batches / 2, 16) : 1;
    const Planes v(batch, x_.channels), m(batch, y_.channels);
    const Scratch sums(kPoints * u.plane, parts);
    const Scratch scratch(kPoints * (v.plane + m.plane), parts > 1 ? team.size() : 1);
    const auto v_rows = multiples(batch, v.row), u_rows = multiples(x_.channels, u.row);
    const auto channels = multiples(x_.channels, 1);
    Team alone;
    Team &outer = parts > 1 ? team : alone, &inner = parts > 1 ? alone : team;
    outer.run(parts, [&](Int part, int member) {
      float *inputs = scratch.data(member), *gradients = inputs + kPoints * v.plane;
      const Int begin = batches * part / parts, end = batches * (part + 1) / parts;
      for (Int index = begin; index < end; ++index) {
        const Int first = index * batch, count = std::min(batch, tiles_ - first);
        gather<Spread>(inner, x_, first, count, v, inputs);
        gather<Evaluate<Tile>>(inner, y_, first, count, m, gradients);
        inner.run(kPoints, [&](Int point, int) {
          multiply({x_.channels, m.row, count, inputs + point * v.plane, channels.data(),
                    v_rows.data(), gradients + point * m.plane, m.row, kLanes,
                    sums.data(part) + point * u.plane, u_rows.data(), index > begin});
        });
      }
    });
    sums.sum(team, parts);
    restore_filters(team, sums.data(), u, dweight);
  }

 private:
  static float scale(int i, int j) { return Points::kScale[i] * Points::kScale[j]; }

  // Calls body(tile - first, image, top, left) for `count` tiles from `first` on.
  template <typename Body>
  INLINE void each_tile(Team& team, Int first, Int count, Int channels, Body body) const {
    team.split(count, kPoints * channels, [&](Int begin, Int end) {
      const Int line = (first + begin) / across_;
      Int n = line / down_, i = line % down_, j = (first + begin) % across_;
      for (Int tile = begin; tile < end; ++tile) {
        body(tile, n, i * Tile, j * Tile);
        if (++j == across_) j = 0, ++i;
        if (i == down_) i = 0, ++n;
      }
    });
  }

  // Transforms tiles of `images`, which read as zero beyond their edges.
  template <typename Transform>
  void gather(Team& team, const Images& images, Int first, Int count, Planes planes,
              float* to) const {
    const Int channels = images.channels, plane = planes.plane;
    const Int below = Tile * images.width * channels;
    each_tile(team, first, count, channels, [&](Int tile, Int n, Int top, Int left) INLINE {
      top += images.top, left += images.left;
      const Int begin = std::max<Int>(0, -left), end = images.width - left;
      const float* rows[Transform::in];  // Each points at the tile's column `begin`.
      UNROLL for (int i = 0; i < Transform::in; ++i) {
        const Int pixel = (n * images.height + top + i) * images.width + left + begin;
        const bool inside = top + i >= 0 && top + i < images.height && begin < end;
        rows[i] = inside ? images.data + pixel * channels : zeros_.data();
      }
      each_vector(channels, [&](Int c, int lanes) INLINE {
        float* const out = to + tile * planes.row + c;
        transform_square<Transform>(
            [&](int i, int j) INLINE {
              if (j < begin || j >= end) return Vec{};
              const float* const from = rows[i] + (j - begin) * channels + c;
              if (i >= Transform::in - Tile) prefetch(from, below);
              return load(from, lanes);
            },
            [&](int i, int j, Vec x) INLINE { store(out + (i * kSize + j) * plane, x); });
      });
    });
  }

  // Turns products into tiles of y.
  void scatter(Team& team, const float* from, Planes planes, Int first, Int count,
               Epilogue epilogue) const {
    const Int channels = y_.channels, row = y_.width * channels, plane = planes.plane;
    each_tile(team, first, count, channels, [&](Int tile, Int n, Int top, Int left) INLINE {
      const Int corner = (n * y_.height + top) * row + left * channels;
      const Int height = y_.height - top, width = y_.width - left;
      each_vector(channels, [&, epilogue](Int c, int lanes) INLINE {
        const float* const in = from + tile * planes.row + c;
        transform_square<Collect<Tile>>(
            [&](int i, int j) INLINE { return load(in + (i * kSize + j) * plane); },
            [&](int i, int j, Vec x) INLINE {
              const Int at = corner + i * row + j * channels + c;
              if (i >= height || j >= width) return;
              prefetch(y_.data + at, Tile * row);
              store(y_.data + at, epilogue(x, c, at, lanes), lanes);
            });
      });
    });
  }

  // Writes a packed matrix for each point.
  static void transform_filters(Team& team, const Filters& f, Planes planes, float* to) {
    constexpr Int kRun = 16;
    const auto rows = multiples(kRun, f.in_step);
    const Int runs = ceil_div(f.in, kRun);
    team.split(planes.row / kLanes * runs, kPoints * kRun * kLanes, [&](Int begin, Int end) {
      for (Int task = begin; task < end; ++task) {
        const Int out = task / runs * kLanes, in = task % runs * kRun;
        const Int count = std::min(kRun, f.in - in), lanes = std::min<Int>(kLanes, f.out - out);
        alignas(64) float taps[Taps * Taps][kRun * kLanes];
        for (int tap = 0; tap < Taps * Taps; ++tap)
          pack(f.data + tap * f.tap_step + in * f.in_step + out * f.out_step, rows.data(),
               f.out_step, count, lanes, taps[tap]);
        for (Int k = 0; k < count; ++k) {
          float* const first = to + out * f.in + (in + k) * kLanes;
          transform_square<Evaluate<Taps>>(
              [&](int i, int j) INLINE { return load(taps[i * Taps + j] + k * kLanes); },
              [&](int i, int j, Vec x) INLINE {
                store(first + (i * kSize + j) * planes.plane, x * scale(i, j));
              });
        }
      }
    });
  }

  void restore_filters(Team& team, const float* from, Planes planes, float* to) const {
    const Int in = x_.channels, out = y_.channels;
    team.split(in, kPoints * out, [&](Int begin, Int end) {
      for (Int k = begin; k < end; ++k)
        each_vector(out, [&](Int c, int lanes) INLINE {
          const float* const first = from + k * planes.row + c;
          transform_square<Collect<Taps>>(
              [&](int i, int j) INLINE {
                return load(first + (i * kSize + j) * planes.plane) * scale(i, j);
              },
              [&](int i, int j, Vec x) INLINE {
                store(to + ((i * Taps + j) * in + k) * out + c, x, lanes);
              });
        });
    });
  }

  Images x_, y_;
  Int down_, across_, tiles_;
  std::vector<float> zeros_;  // Stands for a row above or below an image.
};

template <typename Body>
void with_variant(const Call& call, Images x, Images y, Body body) {
  const Window w = Window::of(call);
  const Int tile = call.integer("tile");
  if (tile == 2 && w.y.taps == 3) return body(Winograd<2, 3>(w.batch, x, y));
  if (tile == 4 && w.y.taps == 3) return body(Winograd<4, 3>(w.batch, x, y));
  if (tile == 4 && w.y.taps == 5) return body(Winograd<4, 5>(w.batch, x, y));
  throw std::invalid_argument("there is no Winograd kernel for this tile and filter");
}

}  // namespace

// (x, weight, bias, residual) -> y
KERNEL(winograd_conv) {
  const Window w = Window::of(call);
  const Images x = Images::of(call.inputs[0], w.y.pad, w.x.pad), y = Images::of(call.outputs[0]);
  const Filters filters{call.inputs[1].data,     x.channels, y.channels,
                        x.channels * y.channels, y.channels, 1};
  with_variant(call, x, y, [&](const auto& winograd) {
    winograd.convolve(call.team, filters, conv_epilogue(call));
  });
}

// (dy, weight, bias, residual) -> dx: a convolution with the filters reversed and transposed.
KERNEL(winograd_input_gradient) {
  const Window w = Window::of(call);
  const Images dy = Images::of(call.inputs[0], w.y.taps - 1 - w.y.pad, w.x.taps - 1 - w.x.pad);
  const Images dx = Images::of(call.outputs[0]);
  const Array& weight = call.inputs[1];
  const Int tap = dx.channels * dy.channels;
  const Filters filters{weight.data + weight.size - tap, dy.channels, dx.channels, -tap, 1,
                        dy.channels};
  with_variant(call, dy, dx, [&](const auto& winograd) {
    winograd.convolve(call.team, filters, conv_epilogue(call));
  });
}

// (x, dy) -> dweight
KERNEL(winograd_weight_gradient) {
  const Window w = Window::of(call);
  const Images x = Images::of(call.inputs[0], w.y.pad, w.x.pad), dy = Images::of(call.inputs[1]);
  with_variant(call, x, dy, [&](const auto& winograd) {
    winograd.weight_gradient(call.team, call.outputs[0].data);
  });
}

}  // namespace singax
