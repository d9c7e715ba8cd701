// 16-bit fixed point, which Intel's processors multiply at twice the rate of float32.
//
// Numbers become whole multiples of a unit (their scale), and their products are summed exactly, a stretch
// (a group of inputs) at a time. A unit is a power of two, so only the smallest bfloat16 weights lose a bit.
#pragma once

#include <cmath>

#include "core/vec.hpp"

namespace LEVEL {

// How this level stores bfloat16 weights that are only multiplied.
#if defined(__AVX512VNNI__) && !defined(__AVX512BF16__)
using MatmulWeight = Int16;
#else
using MatmulWeight = BFloat16;
#endif

// Each stretch of a row of activations has its own unit, so an outlier coarsens only its neighbours.
constexpr int kStretch = 256;

// The limits are in units. Two stretches of this Euclidean length have a dot product below 2^31, even
// once rounding has added up to sqrt(kStretch) / 2 to each length.
constexpr float kLongest = 46300;
constexpr float kHighest = 32760;
static_assert(kStretch <= 32 * 32 && (kLongest + 16) * (kLongest + 16) < 0x1p31f);

// Returns the least unit at which a stretch fits: never zero, and finite only if its sum of squares is.
inline float unit_of(const float* stretch, int count) {
  Vec squares{}, highest{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec v = load(stretch + i, count - i), square = v * v;
    squares += square;
    highest = max(highest, square);
  }
  const float least = std::sqrt(std::max(
      {sum_lanes(squares) / (kLongest * kLongest), max_lanes(highest) / (kHighest * kHighest), 1e-37f}));
  if (!std::isfinite(least)) return least;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(least) + 0x7fffff) & 0x7f800000);  // Rounded up.
}

// Converts a row of activations, with a unit for each stretch.
template <class T>
inline void to_fixed(T* to, float* units, const float* from, int count) {
  for (int i = 0; i < count; i += kStretch)
    units[i / kStretch] = unit_of(from + i, std::min(kStretch, count - i));
  for (int i = 0; i < count; i += kStretch)
    convert(to + i, from + i, std::min(kStretch, count - i), 1 / units[i / kStretch]);
}

// Converts a column of weights, with one unit, which it returns.
template <class T>
inline float to_fixed(T* to, const float* from, int count) {
  float unit = 0;
  for (int i = 0; i < count && std::isfinite(unit); i += kStretch)
    unit = std::max(unit_of(from + i, std::min(kStretch, count - i)), unit);
  convert(to, from, count, 1 / unit);
  return unit;
}

}  // namespace LEVEL
