// The Hadamard transform, which spreads a key's outliers over its dimensions before it is rounded to 8 bits.
// models/kernels/int8_cache.py defines it.
#pragma once

#include "core/vec.hpp"

namespace LEVEL {

// The transform mixes so many neighbours: the largest power of two that divides the head's size.
constexpr int hadamard_order(int size) { return size & -size; }

// Runs the passes whose pairs lie within one vector.
template <int Step = 1>
inline Vec hadamard_lanes(Vec v, int order) {
  if constexpr (Step < kLanes)
    if (Step < order) {
      const Vec partner = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
        return __builtin_shufflevector(v, v, (Lane ^ Step)...);
      }
      (std::make_integer_sequence<int, kLanes>{});
      return hadamard_lanes<2 * Step>(partner + ((lane_numbers() & Step) ? -v : v), order);
    }
  return v;
}

// Each pass turns the pairs (a, b) that lie `step` apart into (a + b, a - b), for a step of 1, 2, 4 and so
// on. That fixes every rounding, whatever the vector's width.
inline void hadamard(float* head, int size) {
  const int order = hadamard_order(size);
  for (int d = 0; d < size; d += kLanes)
    store(head + d, hadamard_lanes(load(head + d, size - d), order), size - d);
  for (int step = kLanes; step < order; step *= 2)
    for (int d = 0; d < size; d += kLanes) {
      if (d & step) continue;
      const Vec a = load(head + d), b = load(head + d + step);
      store(head + d, a + b);
      store(head + d + step, a - b);
    }
}

}  // namespace LEVEL
