// The vector type that every kernel is written over, and the storage formats.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace LEVEL {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;  // A tile of sums may take so many registers.
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
#else
constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

inline Vec splat(float x) { return x - Vec{}; }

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
  for (int lane = 0; lane < count; ++lane) v[lane] = from[lane];
  return v;
}

inline void store(float* to, Vec v, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
}

inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// A NaN in `b` is passed over.
inline Vec max(Vec a, Vec b) { return b > a ? b : a; }

// Folds the lanes pairwise, in an order fixed by the level.
template <int Half = kLanes / 2, class Combine>
inline float fold_lanes(Vec v, Combine combine) {
  if constexpr (Half == 0) {
    return v[0];
  } else {
    const Vec swapped = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(v, v, (Lane ^ Half)...);
    }
    (std::make_integer_sequence<int, kLanes>{});
    return fold_lanes<Half / 2>(combine(v, swapped), combine);
  }
}

inline float sum_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; });
}

inline float max_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return max(a, b); });
}

constexpr float kLog2E = 1.44269504f;

// Returns 2^x for x < 128, to float32's precision or, if Coarse, to well past bfloat16's. It is exact at
// integers and zero below -126; a NaN stays a NaN.
template <bool Coarse = false>
inline Vec exp2(Vec x) {
#if defined(__AVX512F__)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  Vec shifted = x + 12582912.0f;
  shifted = shifted - 12582912.0f > x ? shifted - 1.0f : shifted;
  const Vec fraction = x - (shifted - 12582912.0f);
#endif
  // The polynomials are fitted for the least relative error on [0, 1).
  const auto series = [&](auto... terms) {
    Vec sum;
    int index = 0;
    ((sum = index++ ? fma(sum, fraction, splat(terms)) : splat(terms)), ...);
    return sum;
  };
  const Vec mantissa = Coarse ? series(0.077067585f, 0.227644402f, 0.69511692f, 1.0f)
                              : series(2.1613045e-4f, 1.24678123e-3f, 9.67545486e-3f, 0.0554852792f,
                                       0.240229306f, 0.693147044f, 1.0f);
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126.0f), _CMP_NLT_UQ), mantissa, x);
#else
  return x < -126.0f ? Vec{} : mantissa * (Vec)(((Words)shifted + 127) << 23);
#endif
}

// Returns e^x for x <= 88.
inline Vec exp(Vec x) { return exp2(x * kLog2E); }

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  // Rounds to the nearest, ties to even.
  explicit BFloat16(float x) {
    const uint32_t word = std::bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

using Int8 = int8_t;
using Int16 = int16_t;

#if defined(__AVX512VNNI__)
// Rounds to the nearest, ties to even.
inline void store(Int16* to, Vec v) { _mm256_storeu_epi16(to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(v))); }
#endif

inline void store(BFloat16* to, Vec v) {
#if defined(__AVX512BF16__)
  const __m256bh rounded = _mm512_cvtneps_pbh(v);
  std::memcpy(static_cast<void*>(to), &rounded, sizeof rounded);
#else
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = BFloat16(v[lane]);
#endif
}

// Copies `count` floats in the format of `to`, with zeros up to the next whole vector.
template <class T>
inline void convert(T* to, const float* from, int count, float factor = 1) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i) * factor);
}

}  // namespace LEVEL
