// A row of activations, in the type that it is multiplied in.
#pragma once

#include "core/fixed_point.hpp"

namespace LEVEL {

// Deeper products run in slices, so that a panel and a band of rows stay in the L2 cache together.
constexpr int kSliceDepth = 2048;

// Fixed point sums so many inputs exactly, and then goes on in float32.
constexpr int kStretch = 256;
static_assert(kStretch <= kMostTerms && kSliceDepth % kStretch == 0);

// A unit of a matrix product is a power of two, so only the smallest bfloat16 numbers lose a bit.
inline float stretch_unit(const float* stretch, int count) {
  return round_unit(least_unit(stretch, count), 0);
}

// An input that is left out of the integer sums, and multiplied in float32.
struct Outlier {
  int index;
  float value;
};

// It holds one slice of a row. Its size is a constant, so that a tile reaches all its rows from one
// register, and an odd number of cache lines, so that they fall in different cache sets.
template <class X>
struct Operand;

template <>
struct alignas(64) Operand<float> {
  float values[kSliceDepth + 16];

  void read(const float* from, int count) { convert(values, from, count); }
};

// Each stretch has a unit of its own. A few inputs that dwarf the rest of their stretch would leave it
// no precision, so they are taken out, and multiplied in float32.
template <>
struct alignas(64) Operand<Int16> {
  static constexpr int kStretches = kSliceDepth / kStretch;
  static constexpr int kMostOutliers = 32;  // That is for each stretch.

  Int16 values[kSliceDepth];
  float units[kStretches];
  int outlier_count;
  Outlier outliers[kStretches * kMostOutliers];

  void read(const float* from, int count) {
    outlier_count = 0;
    // In a pass of their own, the units do not wait for one another.
    for (int i = 0; i < count; i += kStretch)
      units[i / kStretch] = stretch_unit(from + i, std::min(kStretch, count - i));
    for (int i = 0; i < count; i += kStretch) {
      const int length = std::min(kStretch, count - i);
      if (is_coarse(from + i, length, units[i / kStretch])) [[unlikely]]
        read_without_outliers(from + i, i, length);
      else
        convert(values + i, from + i, length, 1 / units[i / kStretch]);
    }
  }

 private:
  // Whether seven in eight of the numbers would be left with fewer bits than bfloat16 has.
  static bool is_coarse(const float* stretch, int count, float unit) {
    Ints precise{};
    for (int i = 0; i < count; i += kLanes)
      precise -= (Vec)((Words)load(stretch + i, count - i) & 0x7fffffff) >= 256 * unit;
    const int found = fold_lanes(precise, [](Ints a, Ints b) { return a + b; });
    return found > 0 && found <= count / 8;
  }

  void read_without_outliers(const float* stretch, int first, int count) {
    float rest[kStretch], &unit = units[first / kStretch];
    std::copy_n(stretch, count, rest);
    const int most = outlier_count + kMostOutliers;
    for (int before = -1; before < outlier_count && is_coarse(rest, count, unit);) {
      before = outlier_count;
      for (int i = 0; i < count && outlier_count < most; ++i)
        if (std::abs(rest[i]) >= 4096 * unit)
          outliers[outlier_count++] = {first + i, std::exchange(rest[i], 0)};
      unit = stretch_unit(rest, count);
    }
    convert(values + first, rest, count, 1 / unit);
  }
};

static_assert(sizeof(Operand<float>) % 128 == 64 && sizeof(Operand<Int16>) % 128 == 64);

}  // namespace LEVEL
