// Winograd convolution, for square filters of stride 1.
//
// The output is cut into tiles. Transformed, a tile and a filter meet in one multiplication per
// point, so the convolution is one matrix product per point: tiles by channels, times channels by
// filters. Tiles go through in batches small enough for the transformed values to stay in cache.
// Threads share none of those values: to transform them again is faster than to pass them on.
#include <atomic>
#include <stdexcept>

#include "core/block.h"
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

// The filters go through in blocks of this many inputs and outputs. A panel is a column of blocks.
constexpr Int kInputs = 64, kOutputs = 32;
// Batches are multiples of this many tiles, which fill a product's registers.
constexpr Int kUnit = 8;

// The `index`th of the ranges of `most` that cover `size`.
Range piece(Int size, Int most, Int index) {
  return {index * most, std::min(most, size - index * most)};
}

// The layout of one block of transformed values: a matrix for each point.
struct Planes {
  Int row, plane;

  Planes(Int rows, Int channels) : row(round_up(channels, kLanes)), plane(staggered(rows * row)) {}
};

// The filters, as the forward pass or the input gradient sees them.
struct Filters {
  const float* data;
  Int tap_step, in_step, out_step, vector_step;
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
        depth_(ceil_div(x.channels, kInputs)),
        panels_(ceil_div(y.channels, kOutputs)),
        zeros_(kSize * std::max(x.channels, y.channels)) {}

  void convolve(Team& team, const Filters& filters, const Epilogue& epilogue) const {
    // A thread transforms small filters once. Large ones would then come from main memory, at
    // several times their size, so each batch of tiles transforms a block just before its use.
    const bool once = kPoints * x_.channels * round_up(y_.channels, kLanes) <= 1 << 18 &&
                      tiles_ > 32 * team.size();
    const Grid grid = share_out(ceil_div(tiles_, once ? 32 : most_tiles()), team.size());
    const Int tasks = grid.batches * grid.groups, units = ceil_div(tiles_, kUnit);
    const Int batch = std::min(tiles_, kUnit * ceil_div(units, grid.batches));
    const Buffers b(*this, batch, once ? depth_ * panels_ : 1, team.size());
    std::atomic<Int> next{0};
    team.run(std::min<Int>(tasks, team.size()), [&](Int, int member) {
      const auto [v, m, blocks] = b.of(member);
      for (Int task, done = 0; (task = next++) < tasks; ++done) {
        const Range tiles = share(tiles_, kUnit, grid.batches, task / grid.groups);
        const Range panels = share(panels_, 1, grid.groups, task % grid.groups);
        gather_inputs(tiles, {0, depth_}, b.v, v);
        for (Int panel = panels.first; panel < panels.first + panels.count; ++panel) {
          const Range out = piece(y_.channels, kOutputs, panel);
          for (Int k = 0; k < depth_; ++k) {
            const Range in = piece(x_.channels, kInputs, k);
            float* const u = blocks + (once ? panel * depth_ + k : 0) * kPoints * b.u.plane;
            if (!once || !done || grid.groups > 1) transform_filters(filters, in, out, b.u, u);
            for (Int point = 0; point < kPoints; ++point)
              multiply({tiles.count, round_up(out.count, kLanes), in.count,
                        v + (k * kPoints + point) * b.v.plane, b.v_rows.data(), b.channels.data(),
                        u + point * b.u.plane, kLanes, in.count * kLanes, m + point * b.m.plane,
                        b.m_rows.data(), k > 0});
          }
          scatter(m, b.m, tiles, out, epilogue);
        }
      }
    });
  }

  // Here y holds the output's gradient. A batch of tiles is summed before the last transform.
  void weight_gradient(Team& team, const Array& dweight) const {
    // Each part of the tiles has a sum of its own. The shapes alone fix the parts and the batches.
    const Int most = depth_ * panels_ > 1 ? most_tiles() : 64;
    Int parts = 1;
    while (parts < 16 && parts * most < tiles_ && parts * dweight.size <= 1 << 19) parts *= 2;
    const Int batches = ceil_div(tiles_, parts * most);
    // Further threads take a group of the panels, and then a slice of the inputs' blocks.
    const Int groups = std::min(panels_, ceil_div(team.size(), parts));
    const Int slices = std::min(depth_, ceil_div(team.size(), parts * groups));
    const Buffers b(*this, ceil_div(tiles_, parts * batches), 1, team.size());
    const Scratch sums(dweight.size, parts > 1 ? parts : 0);
    team.run(parts * slices * groups, [&](Int task, int member) {
      const auto [v, m, u] = b.of(member);
      const Int part = task / (slices * groups);
      const Range blocks = share(depth_, 1, slices, task / groups % slices);
      const Range panels = share(panels_, 1, groups, task % groups);
      for (Int index = 0; index < batches; ++index) {
        const Range tiles = share(tiles_, 1, parts * batches, part * batches + index);
        gather_inputs(tiles, blocks, b.v, v);
        for (Int panel = panels.first; panel < panels.first + panels.count; ++panel) {
          const Range out = piece(y_.channels, kOutputs, panel);
          gather<Evaluate<Tile>>(y_, tiles, out, b.m, m);
          for (Int k = blocks.first; k < blocks.first + blocks.count; ++k) {
            const Range in = piece(x_.channels, kInputs, k);
            for (Int point = 0; point < kPoints; ++point)
              multiply({in.count, round_up(out.count, kLanes), tiles.count,
                        v + (k * kPoints + point) * b.v.plane, b.channels.data(), b.v_rows.data(),
                        m + point * b.m.plane, b.m.row, kLanes, u + point * b.u.plane,
                        b.m_rows.data()});
            restore_filters(u, b.u, in, out, index > 0, parts > 1 ? sums.data(part) : dweight.data);
          }
        }
      }
    });
    if (parts == 1) return;
    sums.sum(team, parts);
    std::copy_n(sums.data(), dweight.size, dweight.data);
  }

 private:
  static float scale(int i, int j) { return Points::kScale[i] * Points::kScale[j]; }

  // Enough to pay for transforming the filters, which costs as much as ten tiles, if memory allows.
  Int most_tiles() const { return std::clamp<Int>(1024 / depth_, 32, 128); }

  // A thread's transformed values: all inputs of a batch of tiles (v), one panel of its outputs
  // (m), and some blocks of the filters (u).
  struct Buffers {
    const Planes v, m, u;
    const std::vector<Int> channels, v_rows, m_rows;  // The rows of u lie as those of m.
    const Int inputs;
    const Scratch scratch;

    Buffers(const Winograd& w, Int tiles, Int blocks, int threads)
        : v(tiles, std::min(kInputs, w.x_.channels)),
          m(tiles, std::min(kOutputs, w.y_.channels)),
          u(std::min(kInputs, w.x_.channels), m.row),
          channels(multiples(kInputs, 1)),
          v_rows(multiples(tiles, v.row)),
          m_rows(multiples(std::max(tiles, kInputs), m.row)),
          inputs(kPoints * w.depth_ * v.plane),
          scratch(inputs + kPoints * (m.plane + blocks * u.plane), threads) {}

    std::array<float*, 3> of(int member) const {
      float* const first = scratch.local(member);
      return {first, first + inputs, first + inputs + kPoints * m.plane};
    }
  };

  // A task takes one batch of the tiles through one group of the panels.
  struct Grid {
    Int batches, groups;
  };

  // Each batch transforms the filters again, and each group the tiles, so the longer side is split.
  Grid share_out(Int batches, Int threads) const {
    Grid grid{batches, 1};
    for (Int tasks = batches; tasks < 4 * threads && tasks % threads;
         tasks = grid.batches * grid.groups) {
      const bool tiles_left = kUnit * grid.batches < tiles_, panels_left = grid.groups < panels_;
      if (!tiles_left && !panels_left) break;
      const bool more_tiles = 2 * tiles_ / grid.batches > y_.channels / grid.groups;
      ++(tiles_left && (more_tiles || !panels_left) ? grid.batches : grid.groups);
    }
    return grid;
  }

  // Calls body(tile - tiles.first, image, top, left) for each of the tiles.
  template <typename Body>
  INLINE void each_tile(Range tiles, Body body) const {
    const Int line = tiles.first / across_;
    Int n = line / down_, i = line % down_, j = tiles.first % across_;
    for (Int tile = 0; tile < tiles.count; ++tile) {
      body(tile, n, i * Tile, j * Tile);
      if (++j == across_) j = 0, ++i;
      if (i == down_) i = 0, ++n;
    }
  }

  // Transforms some channels of tiles of `images`, which read as zero beyond their edges.
  template <typename Transform>
  void gather(const Images& images, Range tiles, Range range, Planes planes, float* to) const {
    const Int channels = images.channels, plane = planes.plane;
    const Int ahead = Tile * images.width * channels;
    each_tile(tiles, [&](Int tile, Int n, Int top, Int left) INLINE {
      top += images.top, left += images.left;
      const Int begin = std::max<Int>(0, -left), end = images.width - left;
      const float* rows[Transform::in];  // Each points at the tile's column `begin`.
      UNROLL for (int i = 0; i < Transform::in; ++i) {
        const Int pixel = (n * images.height + top + i) * images.width + left + begin;
        const bool inside = top + i >= 0 && top + i < images.height && begin < end;
        rows[i] = inside ? images.data + pixel * channels + range.first : zeros_.data();
      }
      each_vector(range.count, [&](Int c, int lanes) INLINE {
        float* const out = to + tile * planes.row + c;
        transform_square<Transform>(
            [&](int i, int j) INLINE {
              if (j < begin || j >= end) return Vec{};
              const float* const from = rows[i] + (j - begin) * channels + c;
              if (i >= Transform::in - Tile) prefetch(from, ahead);
              return load(from, lanes);
            },
            [&](int i, int j, Vec x) INLINE { store(out + (i * kSize + j) * plane, x); });
      });
    });
  }

  // Transforms some blocks of channels of tiles of x, one after another.
  void gather_inputs(Range tiles, Range blocks, Planes planes, float* to) const {
    for (Int k = blocks.first; k < blocks.first + blocks.count; ++k)
      gather<Spread>(x_, tiles, piece(x_.channels, kInputs, k), planes,
                     to + k * kPoints * planes.plane);
  }

  // Turns products into some channels of tiles of y.
  void scatter(const float* from, Planes planes, Range tiles, Range range,
               const Epilogue& whole) const {
    const Int channels = y_.channels, row = y_.width * channels, plane = planes.plane;
    const Epilogue epilogue = whole.from(range.first);
    float* const y = y_.data + range.first;
    each_tile(tiles, [&](Int tile, Int n, Int top, Int left) INLINE {
      const Int corner = (n * y_.height + top) * row + left * channels;
      const Int height = std::min<Int>(Tile, y_.height - top);
      const Int width = std::min<Int>(Tile, y_.width - left);
      each_vector(range.count, [&](Int c, int lanes) INLINE {
        const float* const in = from + tile * planes.row + c;
        transform_square<Collect<Tile>>(
            [&](int i, int j) INLINE { return load(in + (i * kSize + j) * plane); },
            [&](int i, int j, Vec x) INLINE {
              const Int at = corner + i * row + j * channels + c;
              if (i >= height || j >= width) return;
              prefetch(y, at + Tile * row);
              store(y + at, epilogue.begin(x, c, at, lanes), lanes);
            });
      });
      if (epilogue.simple()) return;
      Int offsets[Tile * Tile], count = 0;
      for (Int i = 0; i < height; ++i)
        for (Int j = 0; j < width; ++j) offsets[count++] = corner + i * row + j * channels;
      epilogue.activate(y, offsets, count, range.count);
    });
  }

  // Transforms one block of the filters, and meanwhile fetches the next.
  void transform_filters(const Filters& f, Range in, Range out, Planes planes, float* to) const {
    const Int ahead = in.first + kInputs < x_.channels
                          ? kInputs * f.in_step
                          : kOutputs / kLanes * f.vector_step - in.first * f.in_step;
    const Int line = std::max(f.in_step, f.out_step), plane = planes.plane;
    Int rows[kLanes];
    for (Int i = 0; i < kLanes; ++i) rows[i] = i * f.in_step;
    for (Int first = 0; first < in.count; first += kLanes)
      for (Int c = 0; c < out.count; c += kLanes) {
        const Int count = std::min<Int>(kLanes, in.count - first);
        const Int lanes = std::min<Int>(kLanes, out.count - c);
        const float* const square =
            f.data + (in.first + first) * f.in_step + (out.first + c) / kLanes * f.vector_step;
        alignas(64) float copy[Taps * Taps * kLanes * kLanes];
        const bool copied = f.out_step != 1 || lanes < kLanes;
        for (int tap = 0; copied && tap < Taps * Taps; ++tap)
          pack(square + tap * f.tap_step, rows, f.out_step, count, lanes,
               copy + tap * kLanes * kLanes);
        const Int tap_step = copied ? kLanes * kLanes : f.tap_step;
        for (Int n = 0; n < count; ++n) {
          const float* const from = copied ? copy + n * kLanes : square + rows[n];
          float* const own = to + c * in.count + (first + n) * kLanes;
          transform_square<Evaluate<Taps>>(
              [&](int i, int j) INLINE {
                prefetch(square, (i * Taps + j) * f.tap_step + n * line + ahead);
                return load(from + (i * Taps + j) * tap_step);
              },
              [&](int i, int j, Vec x) INLINE {
                store(own + (i * kSize + j) * plane, x * scale(i, j));
              });
        }
      }
  }

  // Turns one block of products into a gradient of the filters, or adds it to one.
  void restore_filters(const float* from, Planes planes, Range in, Range out, bool add,
                       float* to) const {
    const Int row = y_.channels, tap_step = x_.channels * row;
    for (Int k = 0; k < in.count; ++k)
      each_vector(out.count, [&](Int c, int lanes) INLINE {
        const float* const first = from + k * planes.row + c;
        float* const filter = to + (in.first + k) * row + out.first + c;
        transform_square<Collect<Taps>>(
            [&](int i, int j) INLINE {
              return load(first + (i * kSize + j) * planes.plane) * scale(i, j);
            },
            [&](int i, int j, Vec x) INLINE {
              float* const at = filter + (i * Taps + j) * tap_step;
              prefetch(at, 8 * row);
              store(at, add ? x + load(at, lanes) : x, lanes);
            });
      });
  }

  Images x_, y_;
  Int down_, across_, tiles_;
  Int depth_, panels_;        // The numbers of blocks along the inputs and along the outputs.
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

// (x, weight, bias, residual) -> y. The weight may come from `pack_matrix`.
KERNEL(winograd_conv) {
  const Window w = Window::of(call);
  const Images x = Images::of(call.inputs[0], w.y.pad, w.x.pad), y = Images::of(call.outputs[0]);
  const bool packed = call.integer("packed");
  const Int row = packed ? kLanes : y.channels, tap = x.channels * row;
  const Filters filters{call.inputs[1].data, tap, row, 1,
                        packed ? w.y.taps * w.x.taps * tap : kLanes};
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
  const float* const last = weight.data + weight.size - tap;
  const Filters filters{last, -tap, 1, dy.channels, kLanes * dy.channels};
  with_variant(call, dy, dx, [&](const auto& winograd) {
    winograd.convolve(call.team, filters, conv_epilogue(call));
  });
}

// (x, dy) -> dweight
KERNEL(winograd_weight_gradient) {
  const Window w = Window::of(call);
  const Images x = Images::of(call.inputs[0], w.y.pad, w.x.pad), dy = Images::of(call.inputs[1]);
  with_variant(call, x, dy, [&](const auto& winograd) {
    winograd.weight_gradient(call.team, call.outputs[0]);
  });
}

}  // namespace singax
