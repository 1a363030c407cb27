#include "block.h"

namespace singax {
namespace {

// Rows in a tile that is `vectors` wide: its sums, a row of b and one of a must fit in registers.
constexpr int tile_rows(int vectors) {
  if (vectors == 4) return 2;
  return kRegisters == 32 || vectors == 1 ? 8 : 12 / vectors;
}

template <int Rows, int Vectors>
INLINE inline void finish(const Block& p, Int row, Group<Vectors> group,
                          Vec (&sum)[Rows][Vectors]) {
  const auto each = [&](auto body) INLINE {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Int offset = p.c_rows[row + r];
      UNROLL for (int v = 0; v < Vectors; ++v) body(sum[r][v], offset, v);
    }
  };
  float* const c = p.c;
  const float *const bias = p.epilogue.bias, *const residual = p.epilogue.residual;
  const bool rectify = p.epilogue.activation == Activation::kRelu && p.epilogue.simple();
  const auto add = [&](const float* from) INLINE {
    each([&](Vec& x, Int offset, int v) INLINE { x += group.load(from + offset, v); });
  };
  if (p.accumulate) add(c);
  if (const float* from = bias) each([&](Vec& x, Int, int v) INLINE { x += group.load(from, v); });
  if (residual) add(residual);
  if (rectify) each([](Vec& x, Int, int) INLINE { x = relu(x); });
  each([&](Vec& x, Int offset, int v) INLINE { group.store(c + offset, v, x); });
}

// Computes the rows from `row` on in tiles of `Rows`, and what is left in one smaller tile.
// With `Fetch`, each step of the sum also asks for part of the next block's rows.
template <int Rows, int Vectors, bool Fetch = false>
__attribute__((noinline)) void panel(const Block& p, Int row, Group<Vectors> group) {
  const Int depth = p.depth, b_row = p.b_row, b_vector = p.b_vector;
  const Int* const a_columns = p.a_columns;
  for (; row + Rows <= p.rows; row += Rows) {
    const float* a[Rows];
    Vec sum[Rows][Vectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      a[r] = opaque(p.a + p.a_rows[row + r]);
      UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] = Vec{};
      UNROLL for (int j = 0; j < Vectors * kLanes; j += 16) {
        const Int at = p.c_rows[row + r] + group.start + j;
        prefetch(p.c, at);
        if (p.epilogue.residual) prefetch(p.epilogue.residual, at);
      }
    }
    const float* b = p.b + group.start / kLanes * b_vector;
#pragma GCC unroll 2
    for (Int k = 0; k < depth; ++k, b += b_row) {
      const Int column = a_columns[k];
      if constexpr (Fetch) prefetch(p.a, p.next_rows[row + k % 8u] + column);
      Vec factor[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) factor[v] = load(b + v * b_vector);
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] += a[r][column] * factor[v];
    }
    finish(p, row, group, sum);
  }
  if constexpr (Rows > 1)
    if (row < p.rows) panel<Rows - 1>(p, row, group);
}

template <int Vectors>
Int next_panel(const Block& p, Int column) {
  const int last_lanes = std::min<Int>(kLanes, p.columns - column - (Vectors - 1) * kLanes);
  const Group<Vectors> group{column, last_lanes};
  if (p.next_rows && column == 0)
    panel<tile_rows(Vectors), Vectors, true>(p, 0, group);
  else
    panel<tile_rows(Vectors)>(p, 0, group);
  return column + Vectors * kLanes;
}

typedef float Quad __attribute__((vector_size(16), aligned(4)));

// to[i * kLanes + j] = from[j * step + i] for i and j below 4.
INLINE inline void transpose_quad(const float* from, Int step, float* to) {
  Quad x[4];
  UNROLL for (int j = 0; j < 4; ++j) x[j] = *reinterpret_cast<const Quad*>(from + j * step);
  UNROLL for (int round = 0; round < 2; ++round) {
    const Quad a = x[0], b = x[1], c = x[2], d = x[3];
    x[0] = Quad{a[0], c[0], a[1], c[1]}, x[1] = Quad{a[2], c[2], a[3], c[3]};
    x[2] = Quad{b[0], d[0], b[1], d[1]}, x[3] = Quad{b[2], d[2], b[3], d[3]};
  }
  UNROLL for (int i = 0; i < 4; ++i) *reinterpret_cast<Quad*>(to + i * kLanes) = x[i];
}

// Packs one vector's worth of columns that lie `step` apart.
void pack_transposed(const float* from, const Int* rows, Int step, Int depth, int lanes,
                     float* to) {
  for (Int k = 0; k < depth;) {
    const auto follows = [&](int i) { return rows[k + i] == rows[k] + i; };
    if (lanes == kLanes && k + 4 <= depth && follows(1) && follows(2) && follows(3)) {
      UNROLL for (int j = 0; j < kLanes; j += 4)
        transpose_quad(from + rows[k] + j * step, step, to + k * kLanes + j);
      k += 4;
    } else {
      for (int j = 0; j < kLanes; ++j)
        to[k * kLanes + j] = j < lanes ? from[rows[k] + j * step] : 0;
      k += 1;
    }
  }
}

}  // namespace

void multiply(const Block& p) {
  for (Int column = 0; column < p.columns;) {
    // A tile with few sums waits on their latency. So few rows take a wide panel, and no remainder
    // of one vector is left if that can be helped.
    const Int left = ceil_div(p.columns - column, kLanes);
    if (p.rows <= tile_rows(4) && left >= 4)
      column = next_panel<4>(p, column);
    else if (left == 3 || (kRegisters == 32 && left > 4))
      column = next_panel<3>(p, column);
    else
      column = left == 1 ? next_panel<1>(p, column) : next_panel<2>(p, column);
  }
  if (!p.epilogue.simple()) p.epilogue.activate(p.c, p.c_rows, p.rows, p.columns);
}

void pack(const float* from, const Int* rows, Int step, Int depth, Int columns, float* to) {
  if (step != 1) {
    for (Int j = 0; j < columns; j += kLanes)
      pack_transposed(from + j * step, rows, step, depth, std::min<Int>(kLanes, columns - j),
                      to + j * depth);
    return;
  }
  // Several rows at a time fill whole cache lines of the copy.
  for (Int first = 0; first < depth; first += 8) {
    const Int end = std::min(depth, first + 8);
    each_vector(columns, [&](Int j, int lanes) INLINE {
      for (Int k = first; k < end; ++k) {
        prefetch(from + rows[std::min(k + 16, depth - 1)], j);
        store(to + j * depth + k * kLanes, load(from + rows[k] + j, lanes));
      }
    });
  }
}

std::vector<Int> multiples(Int count, Int step) {
  std::vector<Int> offsets(count);
  for (Int i = 0; i < count; ++i) offsets[i] = i * step;
  return offsets;
}

}  // namespace singax
