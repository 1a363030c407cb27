// The one-dimensional transforms of Winograd's minimal filtering (Lavin and Gray, 2016).
//
// A correlation of `Size` inputs d with a filter g is
//   evaluate_transposed(scale * evaluate(g) * spread(d)),
// where evaluate takes a polynomial's values at `Size` points: 0, some pairs +p and -p, and
// infinity. The two points of a pair share their even and odd terms, which halves the work.
#pragma once

#include <array>

#include "core/simd.h"

namespace singax {

template <int Size>
class ToomCook {
  static constexpr int kPairs = Size / 2 - 1;

  // Points near 1 and near each other's reciprocals keep the rounding error small.
  static constexpr float point(int pair) {
    constexpr float points[3][3] = {{1}, {0.625, 1.5}, {1, 0.5, 2}};
    return points[kPairs - 1][pair];
  }

  using Table = std::array<std::array<float, Size>, kPairs + 1>;

  // kPowers[pair][n] is that pair's point to the power n.
  static constexpr Table kPowers = [] {
    Table powers{};
    for (int pair = 0; pair < kPairs; ++pair)
      for (int n = 0; n < Size; ++n) powers[pair][n] = n ? powers[pair][n - 1] * point(pair) : 1;
    return powers;
  }();

  // kProducts[skip] has the coefficients in z of the product of z - p * p over the other pairs.
  static constexpr Table kProducts = [] {
    Table products{};
    for (int skip = 0; skip <= kPairs; ++skip) {
      auto& c = products[skip];
      c[0] = 1;
      for (int pair = 0; pair < kPairs; ++pair)
        for (int n = kPairs; n >= 0 && pair != skip; --n)
          c[n] = (n ? c[n - 1] : 0) - c[n] * point(pair) * point(pair);
    }
    return products;
  }();

  // The sum of kProducts[skip][n] * d[2 * n].
  INLINE static Vec alternate(int skip, const Vec* d) {
    const int degree = skip < kPairs ? kPairs - 1 : kPairs;
    Vec sum = d[2 * degree];
    UNROLL for (int n = 0; n < degree; ++n) sum += kProducts[skip][n] * d[2 * n];
    return sum;
  }

 public:
  // For each point, one over the product of its distances to the other finite ones.
  static constexpr std::array<float, Size> kScale = [] {
    const auto at = [](int i) { return i ? (i % 2 ? 1.0 : -1.0) * point((i - 1) / 2) : 0; };
    std::array<float, Size> scale{};
    for (int i = 0; i < Size; ++i) {
      double product = 1;
      for (int j = 0; j < Size - 1 && i < Size - 1; ++j) product *= i == j ? 1 : at(i) - at(j);
      scale[i] = 1 / product;
    }
    return scale;
  }();

  struct Spread {
    static constexpr int in = Size, out = Size;

    INLINE static void apply(const Vec* d, Vec* to) {
      to[0] = alternate(kPairs, d);
      UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const Vec odd = alternate(pair, d + 1), even = alternate(pair, d + 2);
        to[2 * pair + 1] = even + point(pair) * odd;
        to[2 * pair + 2] = even - point(pair) * odd;
      }
      to[Size - 1] = alternate(kPairs, d + 1);
    }
  };

  template <int Terms>
  struct Evaluate {
    static constexpr int in = Terms, out = Size;

    INLINE static void apply(const Vec* g, Vec* to) {
      to[0] = g[0];
      UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        Vec half[2] = {g[0], g[1]};
        UNROLL for (int n = 2; n < Terms; ++n) half[n % 2] += kPowers[pair][n - n % 2] * g[n];
        to[2 * pair + 1] = half[0] + point(pair) * half[1];
        to[2 * pair + 2] = half[0] - point(pair) * half[1];
      }
      to[Size - 1] = g[Terms - 1];
    }
  };

  template <int Terms>
  struct EvaluateTransposed {
    static constexpr int in = Size, out = Terms;

    INLINE static void apply(const Vec* m, Vec* to) {
      UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const Vec plus = m[2 * pair + 1], minus = m[2 * pair + 2];
        const Vec half[2] = {plus + minus, plus - minus};
        UNROLL for (int n = 0; n < Terms; ++n) {
          const Vec term = kPowers[pair][n] * half[n % 2];
          to[n] = pair ? to[n] + term : term;
        }
      }
      to[0] += m[0];
      to[Terms - 1] += m[Size - 1];
    }
  };
};

// Calls body(i) for each i below Count.
template <int Count, bool Unrolled, typename Body>
INLINE inline void repeat(Body body) {
  if constexpr (Unrolled) {
    UNROLL for (int i = 0; i < Count; ++i) body(i);
  } else {
    _Pragma("GCC unroll 1") for (int i = 0; i < Count; ++i) body(i);
  }
}

// Applies a transform down the columns of a square and then along its rows.
template <typename Transform, typename Read, typename Write>
INLINE inline void transform_square(Read read, Write write) {
  // Unrolling is slow to compile, and pays only if `middle` then stays in registers.
  constexpr bool kSmall = Transform::in <= 3;
  Vec middle[Transform::out][Transform::in], from[Transform::in], to[Transform::out];
  repeat<Transform::in, kSmall>([&](int j) INLINE {
    UNROLL for (int i = 0; i < Transform::in; ++i) from[i] = read(i, j);
    Transform::apply(from, to);
    UNROLL for (int i = 0; i < Transform::out; ++i) middle[i][j] = to[i];
  });
  repeat<Transform::out, kSmall>([&](int i) INLINE {
    Transform::apply(middle[i], to);
    UNROLL for (int j = 0; j < Transform::out; ++j) write(i, j, to[j]);
  });
}

}  // namespace singax
