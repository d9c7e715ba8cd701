// The vector type that every kernel is written over.
//
// Every level computes the same bits. So the kernels use only the operations that IEEE 754 rounds in one
// way (add, multiply, fused multiply-add, divide, square root), and add along a row in `Lanes`.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

namespace LEVEL {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;  // A tile of sums may take so many registers.
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
#elif defined(USE_NEON)
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
#else
constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Adding this rounds a float to the nearest integer, ties to even, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Calls visit(0) ... visit(N - 1) with constants, which keeps arrays indexed by them in registers.
// A function that holds a large one has to be `flatten`, so that every visit is inlined.
template <int N, class Visit>
inline void unroll(const Visit& visit) {
  [&]<int... I>(std::integer_sequence<int, I...>) { (visit(I), ...); }
  (std::make_integer_sequence<int, N>{});
}

inline Vec splat(float x) { return x - Vec{}; }

// Makes the compiler have the vector in a register at this point, and keep such points in their order.
inline Vec in_register(Vec v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(v));
#endif
  return v;
}

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

inline Vec load(const void* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// Loads at most `count` floats; the other lanes hold `rest`.
inline Vec load(const float* from, int count, float rest = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  Vec v = splat(rest);
  for (int lane = 0; lane < (count > 0 ? count & (kLanes - 1) : 0); ++lane) v[lane] = from[lane];
  return v;
}

inline void store(float* to, Vec v, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
}

// Returns a * b + c, rounded once.
#if defined(__AVX512F__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(__AVX2__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
#elif defined(USE_NEON)
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
[[gnu::noinline]] inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(__x86_64__)
  // Without the instruction the C library is slow, and a double holds the product exactly. Rounding the
  // sum twice errs only if the first lands halfway between two floats, or among the subnormal ones.
  const auto upper = [](Vec v) { return _mm_cvtps_pd(_mm_movehl_ps(v, v)); };
  const __m128d low = _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
  const __m128d high = upper(a) * upper(b) + upper(c);
  const Vec sum = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  const Ints dropped = __builtin_shufflevector((Ints)low, (Ints)high, 0, 2, 4, 6) & 0x1fffffff;
  const Ints size = __builtin_shufflevector((Ints)low, (Ints)high, 1, 3, 5, 7) & 0x7fffffff;
  constexpr int32_t kLeastNormal = std::bit_cast<int64_t>(0x1p-126) >> 32;
  if (!_mm_movemask_ps((Vec)((dropped == 0x10000000) | ((size > 0) & (size < kLeastNormal))))) return sum;
#endif
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}
#endif

// A NaN in `b` is passed over.
inline Vec max(Vec a, Vec b) { return b > a ? b : a; }

// Combines each lane with the one half a vector away, then a quarter, and so on.
template <int Half = kLanes / 2, class V, class Combine>
inline auto fold_lanes(V v, Combine combine) {
  if constexpr (Half == 0) {
    return v[0];
  } else {
    const V swapped = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(v, v, (Lane ^ Half)...);
    }
    (std::make_integer_sequence<int, kLanes>{});
    return fold_lanes<Half / 2>(combine(v, swapped), combine);
  }
}

// No lane may be NaN. Which of two zeros wins depends on the width, so the result is never -0.
inline float max_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return max(a, b); }) + 0.0f;
}

// Sixteen floats, in as many vectors as the level needs. A sum of floats depends on its order, so every
// level keeps sixteen running sums.
struct Lanes {
  static constexpr int kCount = 16, kVectors = kCount / kLanes;
  Vec vectors[kVectors];

  // Calls visit(vector, its first lane) for each vector.
  template <class Visit>
  [[gnu::always_inline]] void each(const Visit& visit) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) visit(vectors[v], v * kLanes);
  }

  float sum() const {
    Lanes folded = *this;
    for (int half = kVectors / 2; half > 0; half /= 2)
      for (int v = 0; v < half; ++v) folded.vectors[v] += folded.vectors[v + half];
    return fold_lanes(folded.vectors[0], [](Vec a, Vec b) { return a + b; });
  }
};

inline void store(float* to, const Lanes& lanes) { std::memcpy(to, &lanes, sizeof lanes); }

// Sums along a row. add(sum, i) adds the vector that starts at element i, which may lie past `count`.
template <class Add>
[[gnu::always_inline]] inline float sum_along(int count, const Add& add) {
  Lanes sums{};
  for (int i = 0; i < count; i += Lanes::kCount) sums.each([&](Vec& sum, int lane) { add(sum, i + lane); });
  return sums.sum();
}

// Copies `count` floats, times `factor`, in the format of `to`. Zeros follow up to a multiple of sixteen.
template <class T>
inline void convert(T* to, const float* from, int count, float factor = 1) {
  for (int i = 0; i < count; i += Lanes::kCount) {
    Lanes lanes;
    lanes.each([&](Vec& v, int lane) { v = load(from + i + lane, count - i - lane) * factor; });
    store(to + i, lanes);
  }
}

}  // namespace LEVEL
