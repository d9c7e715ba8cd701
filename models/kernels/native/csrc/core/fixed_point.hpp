// 16-bit fixed point: numbers become whole multiples of a unit (their scale), so that their products can be
// summed exactly. The unit is chosen so that no sum overflows an int32.
#pragma once

#include "core/integers.hpp"

namespace LEVEL {

// The limits are in units. Two vectors of this Euclidean length have a dot product below 2^31, even once
// rounding has added half a unit to each of kMostTerms elements.
constexpr float kLongest = 46300;
constexpr float kHighest = 32760;
constexpr int kMostTerms = 80 * 80;
static_assert((kLongest + 40) * (kLongest + 40) < 0x1p31f);

// Returns the least unit at which `count` numbers are no longer than kLongest, and none passes `highest`.
// It is never zero, and it is finite only if the sum of their squares is.
inline float least_unit(const float* numbers, int count, float highest = kHighest) {
  Vec largest{};
  const float squares = sum_along(count, [&](Vec& sum, int i) {
    const Vec v = load(numbers + i, count - i), square = v * v;
    sum += square;
    largest = max(largest, square);
  });
  return std::sqrt(
      std::max({squares / (kLongest * kLongest), max_lanes(largest) / (highest * highest), 1e-37f}));
}

// Rounds a unit up to so many bits after its leading one.
inline float round_unit(float unit, int bits) {
  const uint32_t dropped = 0x7fffff >> bits;
  return std::isfinite(unit) ? std::bit_cast<float>((std::bit_cast<uint32_t>(unit) + dropped) & ~dropped)
                             : kNaN;
}

}  // namespace LEVEL
