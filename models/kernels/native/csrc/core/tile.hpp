// The register tile behind all three products: by weights, by keys and by values.
//
// The stored side, of type W, lies as [depth / kPack][columns][kPack]: one word for each
// column and step. Lanes run across columns, so an output element is summed by one lane, in order of
// depth, whatever the shape of the tile. That makes a row's bits independent of the other rows.
#pragma once

#include "core/vec.hpp"

namespace LEVEL {

// The operand is the other side. Its format is one that the level has a dot product for, or else
// float32. The stored side is widened to it.
#if defined(__AVX512BF16__)
template <class W>
using Operand = std::conditional_t<std::is_same_v<W, float>, float, BFloat16>;
#elif defined(__AVX512VNNI__)
template <class W>
using Operand = std::conditional_t<std::is_integral_v<W>, Int16, float>;
#else
template <class W>
using Operand = float;
#endif

template <class W>
constexpr int kPack = sizeof(W) == 2 || sizeof(Operand<W>) == 2 ? 2 : 1;

// How many vectors of operands a vector of stored words widens to.
template <class W>
constexpr int kParts = kPack<W> / kPack<Operand<W>>;

// Where element (column, depth) lies among `columns` packed columns.
template <class W>
constexpr size_t packed_index(int column, int depth, int columns) {
  return (size_t(depth / kPack<W>) * columns + column) * kPack<W> + depth % kPack<W>;
}

// Returns part `part` of each word, in the format of the operand.
template <class W>
inline Vec unpack(const W* words, int part) {
  if constexpr (std::is_same_v<W, Operand<W>>) return load(words);
  // Hides that both parts come from one address, or the words would be kept in spare registers
  // that the tile does not have.
  asm volatile("" : "+r"(words));
  const Words pairs = (Words)load(words);
  return (Vec)(part == 0 ? pairs << 16 : pairs & 0xffff0000);
}

inline Vec to_floats(const Int8* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_epi8(from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  Int8 __attribute__((vector_size(kLanes))) narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(__builtin_convertvector(narrow, Ints), Vec);
#endif
}

inline Vec unpack(const Int8* words, int) {
#if defined(__AVX512BF16__)
  return (Vec)_mm512_cvtne2ps_pbh(to_floats(words + kLanes), to_floats(words));
#elif defined(__AVX512VNNI__)
  return (Vec)_mm512_cvtepi8_epi16(_mm256_loadu_epi8(words));
#else
  return to_floats(words);
#endif
}

inline Vec multiply_add(const float* x, Vec stored, Vec sum) { return fma(splat(*x), stored, sum); }

#if defined(__AVX512BF16__)
inline Vec multiply_add(const BFloat16* x, Vec stored, Vec sum) {
  int32_t pair;
  std::memcpy(&pair, x, sizeof pair);
  return _mm512_dpbf16_ps(sum, (__m512bh)stored, (__m512bh)_mm512_set1_epi32(pair));
}
#elif defined(__AVX512VNNI__)
// The sums are int32. This is assembly, since GCC copies every sum around the intrinsic.
inline Vec multiply_add(const Int16* x, Vec stored, Vec sum) {
  int32_t pair;
  std::memcpy(&pair, x, sizeof pair);
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(stored), "v"(_mm512_set1_epi32(pair)));
  return sum;
}
#endif

// Calls visit(0) ... visit(N - 1) with constants, which keeps arrays indexed by them in registers.
// A function that holds a tile has to be `flatten`, so that every visit is inlined.
template <int N, class Visit>
inline void unroll(const Visit& visit) {
  [&]<int... I>(std::integer_sequence<int, I...>) { (visit(I), ...); }
  (std::make_integer_sequence<int, N>{});
}

template <int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors];

  // Calls visit(sum, row, first column) for each vector of sums.
  template <class Visit>
  void each(const Visit& visit) {
    unroll<Rows>([&](int row) { unroll<Vectors>([&](int v) { visit(sums[row][v], row, v * kLanes); }); });
  }

  // Adds x[Rows][steps * kPack] times the stored side. `stored(step, v)` gives the address of the
  // words for vector v; `prefetch(step)` is called once a step. If Keep, the widened words go to `kept`.
  template <class W, bool Keep = false, class Stored, class Prefetch>
  void accumulate(const Operand<W>* x, ptrdiff_t stride, int steps, const Stored& stored,
                  const Prefetch& prefetch, Vec* kept = nullptr) {
    for (int step = 0; step < steps; ++step, x += kPack<W>) {
      prefetch(step);
      unroll<kParts<W>>([&](int part) {
        Vec columns[Vectors];
        unroll<Vectors>([&](int v) { columns[v] = unpack(stored(step, v), part); });
        if constexpr (Keep) unroll<Vectors>([&](int v) { *kept++ = columns[v]; });
        each([&](Vec& sum, int row, int column) {
          sum = multiply_add(x + row * stride + part, columns[column / kLanes], sum);
        });
      });
    }
  }
};

// Calls visit.operator()<count>() for a count from 1 to Most.
template <int Most, class Visit>
inline void with_constant(int count, const Visit& visit) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, visit);
  visit.template operator()<Most>();
}

// Cuts `rows` into the fewest tiles of at most Most rows, evenly, since a low tile is slow. Calls
// visit.operator()<height>(first row) for each.
template <int Most, class Visit>
inline void for_row_tiles(int rows, const Visit& visit) {
  for (int first = 0, tiles = ceil_div(rows, Most); tiles > 0; --tiles) {
    const int height = ceil_div(rows - first, tiles);
    with_constant<Most>(height, [&]<int Rows>() { visit.template operator()<Rows>(first); });
    first += height;
  }
}

inline void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace LEVEL
