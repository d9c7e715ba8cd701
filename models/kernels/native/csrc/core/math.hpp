// Exponentials and logarithms. Those of the C library differ from one system to the next.
#pragma once

#include <numbers>

#include "core/vec.hpp"

namespace LEVEL {

constexpr float kLog2E = 1.44269504f;

// Returns 2^x for x <= 127. It is exact at integers, and a NaN stays a NaN. It has float32's precision and
// is zero below -126 or, if Coarse, it is within 1 part in 9,000 and zero below -30.
template <bool Coarse = false>
inline Vec exp2(Vec x) {
  constexpr float kBiased = kRounder + 127;
  const Vec shifted = x + kBiased, fraction = x - (shifted - kBiased);
  // The polynomials are fitted for the least relative error between -1/2 and 1/2.
  const auto series = [&](auto... terms) {
    Vec sum{};
    int index = 0;
    ((sum = index++ ? fma(sum, fraction, splat(terms)) : splat(terms)), ...);
    return sum;
  };
  const Vec mantissa =
      Coarse ? series(0.0550089292f, 0.242210969f, 0.693282902f, 1.0f)
             : series(1.32647273e-3f, 9.67151299e-3f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f);
  return x < (Coarse ? -30.0f : -126.0f) ? Vec{} : mantissa * (Vec)((Words)shifted << 23);
}

// Returns e^x for x <= 88.
inline Vec exp(Vec x) { return exp2(x * kLog2E); }

// Returns e^x, or e^88 if that is less.
inline float exp(float x) { return exp(splat(x > 88 ? 88 : x))[0]; }

// Returns the natural logarithm of a positive, finite number.
inline float log(double x) {
  if (std::isnan(x)) return kNaN;
  int exponent;
  std::frexp(x / std::numbers::sqrt2, &exponent);
  // This leaves x within a factor of sqrt(2) of 1, where the series of 2 artanh(t) converges quickly.
  x = std::ldexp(x, -exponent);
  const double t = (x - 1) / (x + 1);
  double series = 0;
  for (int odd = 13; odd > 0; odd -= 2) series = series * (t * t) + 2.0 / odd;
  return series * t + exponent * std::numbers::ln2;
}

}  // namespace LEVEL
