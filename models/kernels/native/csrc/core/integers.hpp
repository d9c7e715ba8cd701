// Each level's instructions for 16-bit integers. A vector holds a pair of them in each lane, or their sum
// as an int32. They are exact, so the levels are free to differ here.
#pragma once

#include "core/vec.hpp"

namespace LEVEL {

using Int8 = int8_t;
using Int16 = int16_t;

// It is the upper half of a float32.
struct BFloat16 {
  uint16_t bits;

  static BFloat16 truncated(float x) { return {uint16_t(std::bit_cast<uint32_t>(x) >> 16)}; }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

inline Vec to_floats(Vec integers) { return __builtin_convertvector((Ints)integers, Vec); }

// These two return the first or the second of each pair, as a float.
inline Vec from_int16(Vec pairs, int part) {
  return to_floats((Vec)((Ints)(part == 0 ? (Words)pairs << 16 : (Words)pairs) >> 16));
}
inline Vec from_bfloat16(Vec pairs, int part) {
  return (Vec)(part == 0 ? (Words)pairs << 16 : (Words)pairs & 0xffff0000);
}

// Loads a vector of pairs from half as many bytes.
inline Vec load_pairs(const Int8* from) {
#if defined(__AVX512F__)
  return (Vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from));
#elif defined(__AVX2__)
  return (Vec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
#else
  Int8 __attribute__((vector_size(kLanes * 2))) narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  using Wide = Int16 __attribute__((vector_size(kLanes * 4)));
  return (Vec) __builtin_convertvector(narrow, Wide);
#endif
}

// Rounds pairs of bfloat16 to pairs of Int16: to the nearest, ties to even.
inline Vec round_pairs(Vec pairs) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_unpacklo_epi16(__m512i{}, (__m512i)pairs);
  const __m512i high = _mm512_unpackhi_epi16(__m512i{}, (__m512i)pairs);
  return (Vec)_mm512_packs_epi32(_mm512_cvtps_epi32((Vec)low), _mm512_cvtps_epi32((Vec)high));
#elif defined(__AVX2__)
  const __m256i low = _mm256_unpacklo_epi16(__m256i{}, (__m256i)pairs);
  const __m256i high = _mm256_unpackhi_epi16(__m256i{}, (__m256i)pairs);
  return (Vec)_mm256_packs_epi32(_mm256_cvtps_epi32((Vec)low), _mm256_cvtps_epi32((Vec)high));
#else
  const auto rounded = [&](int part) { return (Words)(from_bfloat16(pairs, part) + kRounder); };
  return (Vec)((rounded(0) & 0xffff) | rounded(1) << 16);
#endif
}

// Rounds floats that fit to Int16: to the nearest, ties to even.
inline void store(Int16* to, const Lanes& lanes) {
#if defined(__AVX512F__)
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(lanes.vectors[0])));
#elif defined(__AVX2__)
  const __m256i mixed =
      _mm256_packs_epi32(_mm256_cvtps_epi32(lanes.vectors[0]), _mm256_cvtps_epi32(lanes.vectors[1]));
  _mm256_storeu_si256((__m256i*)to, _mm256_permute4x64_epi64(mixed, 0b11'01'10'00));
#else
  using Narrow = uint16_t __attribute__((vector_size(kLanes * 2)));
  for (const Vec v : lanes.vectors) {
    const Narrow narrow = __builtin_convertvector((Words)(v + kRounder), Narrow);
    std::memcpy(to, &narrow, sizeof narrow);
    to += kLanes;
  }
#endif
}

// Adds to each sum the dot product of its pair in `stored` with the pair at `x`.
//
// The wide levels are assembly. GCC copies every sum around the intrinsics, and Zen runs 40% faster with a
// float's broadcast and two products before their two additions than with the order that GCC picks.
template <int Vectors>
inline void multiply_add(const Int16* x, const Vec (&stored)[Vectors], Vec (&sums)[Vectors]) {
#if defined(__AVX2__)
  Vec pair;
  asm("vbroadcastss %1, %0" : "=v"(pair) : "m"(*(const float*)x));
#else
  uint32_t word;
  std::memcpy(&word, x, sizeof word);
  const Words pair = word + Words{};
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  unroll<Vectors>([&](int v) {
    Vec sum = sums[v];
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(Vec(stored[v])), "v"(pair));
#else
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(Vec(stored[v])), "x"(pair));
#endif
    sums[v] = sum;
  });
#elif defined(__AVX2__)
  unroll<ceil_div(Vectors, 2)>([&](int half) {
    const int v = 2 * half, w = std::min(v + 1, Vectors - 1);
    const Vec first = stored[v], second = stored[w];
    Vec first_sum = sums[v], second_sum = sums[w], own = pair, spare;
    if (v == w)
      asm("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(second_sum), "+&v"(own) : "v"(second));
    else
      asm("vpmaddwd %4, %3, %2; vpmaddwd %5, %3, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
          : "+v"(first_sum), "+v"(second_sum), "=&v"(spare), "+&v"(own)
          : "v"(first), "v"(second));
    sums[v] = first_sum;
    sums[w] = second_sum;
  });
#elif defined(__x86_64__)
  unroll<Vectors>([&](int v) {
    sums[v] = (Vec)_mm_add_epi32((__m128i)sums[v], _mm_madd_epi16((__m128i)stored[v], (__m128i)pair));
  });
#elif defined(USE_NEON)
  unroll<Vectors>([&](int v) {
    // The firsts of the pairs go to the lower half. All rows of a tile share this shuffle.
    const int16x8_t pairs = (int16x8_t)stored[v];
    const int16x8_t apart = __builtin_shufflevector(pairs, pairs, 0, 2, 4, 6, 1, 3, 5, 7);
    const int32x4_t sum = vmlal_laneq_s16((int32x4_t)sums[v], vget_low_s16(apart), (int16x8_t)pair, 0);
    sums[v] = (Vec)vmlal_high_laneq_s16(sum, apart, (int16x8_t)pair, 1);
  });
#else
  const auto firsts = [](Words pairs) { return (Words)((Ints)(pairs << 16) >> 16); };
  const auto seconds = [](Words pairs) { return (Words)((Ints)pairs >> 16); };
  unroll<Vectors>([&](int v) {
    const Words pairs = (Words)stored[v];
    sums[v] = (Vec)((Words)sums[v] + firsts(pairs) * firsts(pair) + seconds(pairs) * seconds(pair));
  });
#endif
}

}  // namespace LEVEL
