// Elementary functions and activations of a vector. All of them pass NaN through.
#pragma once

#include "call.h"

namespace singax {

// exp(x) as power * (1 + fraction), where the power is one of two. |x| counts as 87 at most.
struct Exponential {
  Vec power, fraction;

  INLINE explicit Exponential(Vec x) {
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    x = at_most(87, at_least(-87, x));
    const Vec rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two exact steps.
    Vec series = splat(1.38581606e-3f);  // A least-squares fit to (exp(r) - 1 - r) / r^2.
    UNROLL for (float term : {8.36668428e-3f, 4.16675969e-2f, 0.166665419f, 0.499999967f})
      series = series * r + term;
    power = Vec((Words(rounded) + 127) << 23);
    fraction = series * (r * r) + r;
  }
};

// Exactly 0 below -87, so also at minus infinity. It saturates before it would overflow.
INLINE inline Vec exp(Vec x) {
  const Exponential e(x);
  return x < -87 ? Vec{} : e.power * e.fraction + e.power;
}

// exp(x) - 1, to a few units in the last place even near 0.
INLINE inline Vec expm1(Vec x) {
  const Exponential e(x);
  return e.power * e.fraction + (e.power - 1);
}

// It needs no accuracy in exp(x) - 1, and so takes a shorter route than Exponential's.
INLINE inline Vec sigmoid(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves a float's biased exponent in the low bits.
  x = at_most(87, at_least(-87, x));
  const Vec rounded = x * -1.44269504f + kRounder, n = rounded - kRounder;
  const Vec r = x + n * 0.693359375f - n * 2.12194440e-4f;
  Vec series = splat(-0.00829031478f);  // A minimax fit to exp(-r), within 1e-7.
  UNROLL for (float term : {0.0418979308f, -0.166676357f, 0.499991502f, -0.999999745f, 1.0f})
    series = series * r + term;
  return 1 / (Vec(Words(rounded) << 23) * series + 1);
}

INLINE inline Vec tanh(Vec x) {
  const Vec e = expm1(x + x);
  return e / (e + 2);
}

// In the order of ACTIVATIONS in operations/epilogue.py.
enum class Activation { kNone, kRelu, kRelu6, kGelu, kGeluTanh, kSilu, kSigmoid, kTanh };

inline Activation activation_of(const Call& call) { return Activation(call.integer("activation")); }

// A function's value and derivative at one point. The compiler drops the one that goes unused.
struct Activated {
  Vec value, slope;
};

template <Activation Kind>
struct Activate {
  static constexpr Activation kind = Kind;

  INLINE Activated operator()(Vec x) const {
    if constexpr (Kind == Activation::kRelu) {
      return {relu(x), x > 0 ? splat(1) : Vec{}};
    } else if constexpr (Kind == Activation::kRelu6) {
      // Half the slope at the two corners, as jax.numpy.clip has.
      const Vec inside = ((x > 0) & (x < 6)) ? splat(1) : Vec{};
      return {at_most(6, relu(x)), ((x == 0) | (x == 6)) ? splat(0.5f) : inside};
    } else if constexpr (Kind == Activation::kGelu) {
      // The normal distribution's tail is its bell times a polynomial in t, fitted to 1.5e-7.
      const Vec bell = exp(-0.5f * x * x), t = 1 / (1 + 0.3f * Vec(Ints(x) & 0x7fffffff));
      Vec series = splat(0.0356762472f);
      UNROLL for (float term : {-0.157209376f, 0.206364598f, -0.0536940622f, 0.128567238f,
                                0.099911765f, 0.120754236f, 0.11962928f})
        series = series * t + term;
      const Vec tail = series * (t * bell), share = x < 0 ? tail : 1 - tail;
      return {x * share, share + 0.398942280f * x * bell};
    } else if constexpr (Kind == Activation::kGeluTanh) {
      constexpr float kLinear = 2 * 0.797884561f, kCubic = kLinear * 0.044715f;
      const Vec share = sigmoid(x * (kLinear + kCubic * x * x)), value = x * share;
      return {value, share + value * (1 - share) * (kLinear + 3 * kCubic * x * x)};
    } else if constexpr (Kind == Activation::kSilu) {
      const Vec share = sigmoid(x), value = x * share;
      return {value, share + value * (1 - share)};
    } else if constexpr (Kind == Activation::kSigmoid) {
      const Vec value = sigmoid(x);
      return {value, value * (1 - value)};
    } else if constexpr (Kind == Activation::kTanh) {
      const Vec value = tanh(x);
      return {value, (1 - value) * (1 + value)};
    } else {
      return {x, splat(1)};
    }
  }

  // The gradient of x. A relu selects, so that what it shuts out stays out even if it is infinite.
  INLINE Vec gradient(Vec x, Vec dy) const {
    if constexpr (Kind == Activation::kRelu) return x > 0 ? dy : Vec{};
    return dy * (*this)(x).slope;
  }
};

// Calls body(activate) with the Activate of that kind, so that the body is compiled for each.
template <typename Body>
INLINE inline void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::kNone: return body(Activate<Activation::kNone>{});
    case Activation::kRelu: return body(Activate<Activation::kRelu>{});
    case Activation::kRelu6: return body(Activate<Activation::kRelu6>{});
    case Activation::kGelu: return body(Activate<Activation::kGelu>{});
    case Activation::kGeluTanh: return body(Activate<Activation::kGeluTanh>{});
    case Activation::kSilu: return body(Activate<Activation::kSilu>{});
    case Activation::kSigmoid: return body(Activate<Activation::kSigmoid>{});
    case Activation::kTanh: return body(Activate<Activation::kTanh>{});
  }
}

}  // namespace singax
