// Vectors of floats, as wide as the instruction set that this build targets.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace singax {

using Int = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(SINGAX_WIDE)  // AVX-512's shapes, to test them on a machine that lacks it.
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

INLINE inline Vec splat(float x) { return x - Vec{}; }

// first, first + 1, ...
INLINE inline Ints numbers(Int first) {
  Ints lanes{};
  UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes + int(first);
}

// These let NaN pass. GCC would not make one instruction of a comparison with a constant.
#if defined(__AVX512F__)
INLINE inline Vec at_least(float low, Vec x) { return _mm512_maskz_max_ps(-1, splat(low), x); }
INLINE inline Vec at_most(float high, Vec x) { return _mm512_maskz_min_ps(-1, splat(high), x); }
#elif defined(__AVX2__)
INLINE inline Vec at_least(float low, Vec x) { return _mm256_max_ps(splat(low), x); }
INLINE inline Vec at_most(float high, Vec x) { return _mm256_min_ps(splat(high), x); }
#else
INLINE inline Vec at_least(float low, Vec x) { return x < low ? splat(low) : x; }
INLINE inline Vec at_most(float high, Vec x) { return x > high ? splat(high) : x; }
#endif

INLINE inline Vec relu(Vec x) { return at_least(0, x); }

// Adds the two halves of a vector, and then the halves of that, until one float is left.
template <int Count = kLanes, typename Vector>
INLINE inline float sum_of_lanes(Vector x) {
  if constexpr (Count == 4) {
    return (x[0] + x[2]) + (x[1] + x[3]);
  } else {
    typedef float Half __attribute__((vector_size(2 * Count)));
    Half halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return sum_of_lanes<Count / 2>(halves[0] + halves[1]);
  }
}

// The first `lanes` floats at `from`, and then zeros. Nothing past them is read.
INLINE inline Vec load(const float* from, int lanes = kLanes) {
  if (__builtin_expect(lanes == kLanes, 1)) return *reinterpret_cast<const Unaligned*>(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << lanes) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < lanes));
#else
  Vec x{};
  for (int i = 0; i < kLanes - 1; ++i) x[i] = i < lanes ? from[i] : 0;
  return x;
#endif
}

// Writes the first `lanes` floats of `x`.
INLINE inline void store(float* to, Vec x, int lanes = kLanes) {
  if (__builtin_expect(lanes == kLanes, 1)) {
    *reinterpret_cast<Unaligned*>(to) = x;
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << lanes) - 1, x);
#elif defined(__AVX2__)
  // AMD's masked store is microcoded, and slower than these three.
  __m128 rest = _mm256_castps256_ps128(x);
  if (lanes & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(x, 1), to += 4;
  if (lanes & 2) _mm_storeu_si64(to, __m128i(rest)), rest = _mm_movehl_ps(rest, rest), to += 2;
  if (lanes & 1) _mm_store_ss(to, rest);
#else
  for (int i = 0; i < kLanes - 1; ++i)
    if (i < lanes) to[i] = x[i];
#endif
}

// Starts to fetch what lies `ahead` floats on from `from`, which may be past the array's end.
// Processors do not foresee reads that hop between rows. One request beside each load hides their
// latency; the same requests in a burst gain nothing.
INLINE inline void prefetch(const float* from, Int ahead) {
  const auto address = reinterpret_cast<std::uintptr_t>(from) + ahead * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// A load in a pass through a large array, which also asks for what lies further on: a page,
// by default.
INLINE inline Vec stream(const float* from, int lanes, Int ahead = 1024) {
  prefetch(from, ahead);
  return load(from, lanes);
}

// Calls body(start, lanes) for each vector of a row of `count` floats. The body is compiled twice,
// so that only the last, partial vector pays for its masks.
template <typename Body>
INLINE inline void each_vector(Int count, Body body) {
  Int start = 0;
  for (; start + kLanes <= count; start += kLanes) body(start, kLanes);
  if (start < count) body(start, int(count - start) % kLanes);
}

// Keeps a pointer in one register. Without this, compilers take its sum apart and add the parts
// again for each use in an inner loop.
template <typename T>
INLINE inline T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// `Count` vectors side by side, of which the last may be partial.
template <int Count>
struct Group {
  static constexpr int size = Count;
  Int start;
  int last_lanes;

  INLINE Int at(int v) const { return start + v * kLanes; }
  INLINE int lanes(int v) const { return v == Count - 1 ? last_lanes : kLanes; }
  INLINE Vec load(const float* row, int v) const {
    return singax::load(opaque(row + start) + v * kLanes, lanes(v));
  }
  INLINE void store(float* row, int v, Vec x) const {
    singax::store(opaque(row + start) + v * kLanes, x, lanes(v));
  }
};

// Calls body(group) along a row of `count` floats, four vectors at a time: enough independent sums
// to hide the latency of an addition.
template <typename Body>
INLINE inline void each_group(Int count, Body body) {
  Int start = 0;
  for (; start + 4 * kLanes <= count; start += 4 * kLanes) body(Group<4>{start, kLanes});
  const int last_lanes = int((count - 1) % kLanes) + 1;
  switch (ceil_div(count - start, kLanes)) {
    case 1: return body(Group<1>{start, last_lanes});
    case 2: return body(Group<2>{start, last_lanes});
    case 3: return body(Group<3>{start, last_lanes});
    case 4: return body(Group<4>{start, last_lanes});
  }
}

}  // namespace singax
