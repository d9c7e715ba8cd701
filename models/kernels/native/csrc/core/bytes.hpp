// Each level's instructions for 8-bit integers and for narrow floats. They are exact, so the levels are free
// to differ here.
#pragma once

#include "core/integers.hpp"

namespace LEVEL {

// A dot product multiplies four unsigned bytes in each lane by four signed ones. Some levels add those to
// the lane's int32. Others add the first two to one int16 and the last two to another, where they wrap.
enum class ByteSums { none, int16, int32 };
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(USE_DOTPROD)
constexpr ByteSums kByteSums = ByteSums::int32;
#elif defined(__AVX2__)
constexpr ByteSums kByteSums = ByteSums::int16;
#else
constexpr ByteSums kByteSums = ByteSums::none;
#endif

// Arm multiplies only bytes of one signedness, so there a stored byte counts as so much less.
#if defined(USE_DOTPROD)
constexpr int kByteShift = 128;
#else
constexpr int kByteShift = 0;
#endif

// Adds to each sum the dot product of its bytes in `stored` with the four at `x`. With sums of int16, the
// stored bytes have to be below 128. See `multiply_add` for 16 bits on why this is assembly.
template <int Vectors>
inline void multiply_add(const Int8* x, const Vec (&stored)[Vectors], Vec (&sums)[Vectors]) {
#if defined(__AVX2__)
  Vec quad;
  asm("vbroadcastss %1, %0" : "=v"(quad) : "m"(*(const float*)x));
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  unroll<Vectors>([&](int v) {
    Vec sum = sums[v];
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(Vec(stored[v])), "v"(quad));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(Vec(stored[v])), "x"(quad));
#endif
    sums[v] = sum;
  });
#elif defined(__AVX2__)
  unroll<Vectors / 2>([&](int half) {
    const Vec first = stored[2 * half], second = stored[2 * half + 1];
    Vec first_sum = sums[2 * half], second_sum = sums[2 * half + 1], own = quad, spare;
    asm("vpmaddubsw %3, %4, %2; vpmaddubsw %3, %5, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
        : "+v"(first_sum), "+v"(second_sum), "=&v"(spare), "+&v"(own)
        : "v"(first), "v"(second));
    sums[2 * half] = first_sum;
    sums[2 * half + 1] = second_sum;
  });
#elif defined(USE_DOTPROD)
  const int8x16_t quad = (int8x16_t)vld1q_dup_s32(reinterpret_cast<const int32_t*>(x));
  unroll<Vectors>([&](int v) {
    sums[v] = (Vec)vdotq_s32((int32x4_t)sums[v], (int8x16_t)((Words)stored[v] ^ 0x80808080), quad);
  });
#endif
}

// Returns the sum of each lane's two int16, as a float.
inline Vec add_pairs(Vec pairs) {
#if defined(__AVX512F__)
  return to_floats((Vec)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return to_floats((Vec)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)));
#else
  return from_int16(pairs, 0) + from_int16(pairs, 1);
#endif
}

// Replaces each byte, which is below 16, with that entry of the table.
inline Words look_up(const uint8_t (&table)[16], Words indices) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)),
                                    (__m512i)indices);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)),
                                    (__m256i)indices);
#elif defined(USE_NEON)
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
  auto bytes = (uint8_t __attribute__((vector_size(sizeof indices))))indices;
  for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = table[bytes[i]];
  return (Words)bytes;
#endif
}

// Loads an integer of 8 or 16 bits into each lane.
template <class T>
inline Ints load_narrow(const void* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
  const __m128i bytes = _mm_loadu_si128((const __m128i*)from);
  return (Ints)(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 2) return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
  const __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
  return (Ints)(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  T narrow[kLanes];
  std::memcpy(narrow, from, sizeof narrow);
  return Ints{narrow[0], narrow[1], narrow[2], narrow[3]};
#endif
}

// Stores the low byte of each lane, which has to fit an int8.
inline void store_bytes(Int8* to, Ints numbers) {
#if defined(__AVX512F__)
  _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8((__m512i)numbers));
#elif defined(__AVX2__)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)numbers),
                                         _mm256_extracti128_si256((__m256i)numbers, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(halves, halves));
#else
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = numbers[lane];
#endif
}

// Widens the finite floats that lie in the low bits of each lane: a sign, an exponent and a mantissa.
template <int Exponent, int Mantissa>
inline Vec from_minifloat(Words bits) {
  constexpr int kBias = (1 << (Exponent - 1)) - 1, kSize = Exponent + Mantissa;
  const Ints size = (Ints)bits & ((1 << kSize) - 1);
  const Vec normal = (Vec)((size << (23 - Mantissa)) + ((127 - kBias) << 23));
  const Vec subnormal = to_floats((Vec)size) * (1.0f / (1 << (kBias - 1 + Mantissa)));
  return (Vec)((Words)(size < (1 << Mantissa) ? subnormal : normal) | (bits << (31 - kSize) & 0x80000000));
}

inline Vec from_e4m3(Words bits) { return (bits & 0x7f) == 0x7f ? splat(kNaN) : from_minifloat<4, 3>(bits); }

inline Vec load_float16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#elif defined(USE_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(from))));
#else
  const Words bits = (Words)load_narrow<uint16_t>(from), wide = (Words)from_minifloat<5, 10>(bits);
  return (Vec)((bits & 0x7c00) == 0x7c00 ? wide | 0x7f800000 : wide);
#endif
}

}  // namespace LEVEL
