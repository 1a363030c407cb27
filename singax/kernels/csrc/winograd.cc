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

// The filters go through in blocks of this many inputs and outputs.
constexpr Int kInputs = 64, kOutputs = 32;
// The most tiles in a batch. Transforming a block of filters costs as much as 10 to 20 of them.
constexpr Int kTiles = 128;

struct Range {
  Int first, count;

  // The `index`th of the ranges of `most` that cover `size`.
  static Range piece(Int size, Int most, Int index) {
    return {index * most, std::min(most, size - index * most)};
  }

  // The `index`th of `parts` nearly equal parts.
  Range share(Int parts, Int index) const {
    return {first + count * index / parts, count * (index + 1) / parts - count * index / parts};
  }
};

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
    // Small filters are transformed once. Large ones would then come from main memory, at several
    // times their size, so each batch of tiles transforms a block of them just before its use.
    const Planes u(std::min<Int>(kInputs, x_.channels), std::min<Int>(kOutputs, y_.channels));
    const Int block = kPoints * u.plane;
    const bool once = block * depth_ * panels_ <= 1 << 18 && tiles_ > 16;
    const Scratch transformed(block, once ? depth_ * panels_ : team.size());
    team.run(once ? depth_ * panels_ : 0, [&](Int index, int) {
      transform_filters(filters, index % depth_, index / depth_, u, transformed.data(index));
    });

    // Threads take whole batches if there are enough, and otherwise share each.
    const bool many = tiles_ >= team.size() * (once ? 8 : 48);
    const Int most = once ? 32 : kTiles;
    const Int batches = round_up(ceil_div(tiles_, most), many ? team.size() : 1);
    const Int batch = round_up(ceil_div(tiles_, batches), 8);
    const Planes v(batch, std::min<Int>(kInputs, x_.channels)), m(batch, u.row);
    const Scratch inputs(depth_ * kPoints * v.plane, many ? team.size() : 1);
    const Scratch products(kPoints * m.plane, team.size());
    const auto v_rows = multiples(batch, v.row), m_rows = multiples(batch, m.row);
    const auto channels = multiples(v.row, 1);
    Team alone;
    Team &outer = many ? team : alone, &inner = many ? alone : team;
    outer.run(ceil_div(tiles_, batch), [&](Int index, int owner) {
      const Range tiles = Range::piece(tiles_, batch, index);
      gather_inputs(inner, tiles, v, inputs.data(owner));
      inner.run(panels_, [&](Int panel, int helper) {
        const Int member = owner + helper;  // One of them is 0.
        const Range out = Range::piece(y_.channels, kOutputs, panel);
        for (Int k = 0; k < depth_; ++k) {
          const Range in = Range::piece(x_.channels, kInputs, k);
          float* const factors = transformed.data(once ? panel * depth_ + k : member);
          if (!once) transform_filters(filters, k, panel, u, factors);
          for (Int point = 0; point < kPoints; ++point)
            multiply({tiles.count, round_up(out.count, kLanes), in.count,
                      inputs.data(owner) + (k * kPoints + point) * v.plane, v_rows.data(),
                      channels.data(), factors + point * u.plane, kLanes, in.count * kLanes,
                      products.data(member) + point * m.plane, m_rows.data(), k > 0});
        }
        scatter(products.data(member), m, tiles, out, epilogue);
      });
    });
  }

  // Here y holds the output's gradient. A batch of tiles is summed before the last transform.
  void weight_gradient(Team& team, const Array& dweight) const {
    // Each part of the tiles has a sum of its own. The shapes alone fix the parts and the batches.
    const Int most = depth_ * panels_ > 1 ? kTiles : kTiles / 2;
    Int parts = 1;
    while (parts < 16 && parts * most < tiles_ && parts * dweight.size <= 1 << 19) parts *= 2;
    const Int batches = ceil_div(tiles_, parts * most), batch = ceil_div(tiles_, parts * batches);
    const bool many = parts >= std::min<Int>(team.size(), panels_ + 1);
    const Planes u(std::min<Int>(kInputs, x_.channels), std::min<Int>(kOutputs, y_.channels));
    const Planes v(batch, std::min<Int>(kInputs, x_.channels)), m(batch, u.row);
    const Scratch sums(dweight.size, parts > 1 ? parts : 0);
    const Scratch inputs(depth_ * kPoints * v.plane, many ? team.size() : 1);
    const Scratch gradients(kPoints * m.plane, team.size()), products(kPoints * u.plane, team.size());
    const auto v_rows = multiples(batch, v.row), u_rows = multiples(v.row, u.row);
    const auto channels = multiples(v.row, 1);
    Team alone;
    Team &outer = many ? team : alone, &inner = many ? alone : team;
    outer.run(parts, [&](Int part, int owner) {
      for (Int index = 0; index < batches; ++index) {
        const Range tiles = Range{0, tiles_}.share(parts * batches, part * batches + index);
        gather_inputs(inner, tiles, v, inputs.data(owner));
        inner.run(panels_, [&](Int panel, int helper) {
          const Int member = owner + helper;  // One of them is 0.
          const Range out = Range::piece(y_.channels, kOutputs, panel);
          gather<Evaluate<Tile>>(y_, tiles, out, m, gradients.data(member));
          for (Int k = 0; k < depth_; ++k) {
            const Range in = Range::piece(x_.channels, kInputs, k);
            for (Int point = 0; point < kPoints; ++point)
              multiply({in.count, round_up(out.count, kLanes), tiles.count,
                        inputs.data(owner) + (k * kPoints + point) * v.plane, channels.data(),
                        v_rows.data(), gradients.data(member) + point * m.plane, m.row, kLanes,
                        products.data(member) + point * u.plane, u_rows.data()});
            restore_filters(products.data(member), u, in, out, index > 0,
                            parts > 1 ? sums.data(part) : dweight.data);
          }
        });
      }
    });
    if (parts == 1) return;
    sums.sum(team, parts);
    std::copy_n(sums.data(), dweight.size, dweight.data);
  }

 private:
  static float scale(int i, int j) { return Points::kScale[i] * Points::kScale[j]; }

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

  // Transforms all channels of tiles of x, one block after another.
  void gather_inputs(Team& team, Range tiles, Planes planes, float* to) const {
    const Int parts = std::min<Int>(ceil_div(2 * team.size() - 1, depth_), tiles.count);
    team.run(depth_ * parts, [&](Int task, int) {
      const Range own = tiles.share(parts, task % parts);
      gather<Spread>(x_, own, Range::piece(x_.channels, kInputs, task / parts), planes,
                     to + task / parts * kPoints * planes.plane +
                         (own.first - tiles.first) * planes.row);
    });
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
              store(y + at, begin_epilogue(epilogue, x, c, at, lanes), lanes);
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
  void transform_filters(const Filters& f, Int k, Int panel, Planes planes, float* to) const {
    const Range in = Range::piece(x_.channels, kInputs, k);
    const Range out = Range::piece(y_.channels, kOutputs, panel);
    const Int ahead = k + 1 < depth_ ? kInputs * f.in_step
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
        transform_square<Collect<Taps>>(
            [&](int i, int j) INLINE {
              return load(first + (i * kSize + j) * planes.plane) * scale(i, j);
            },
            [&](int i, int j, Vec x) INLINE {
              float* const at = to + (i * Taps + j) * tap_step + (in.first + k) * row + out.first + c;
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
  const Filters filters{weight.data + weight.size - tap, -tap, 1, dy.channels, kLanes * dy.channels};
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
