// The register tile behind all three products: by weights, by keys and by values.
//
// The stored side, of type W, lies as [depth / kPack][columns][kPack]. The other side, the operand, has the
// type X: Int16 or float. The stored side is widened to it. Lanes run across columns, so an output element
// is summed by one lane, in order of depth, whatever the tile's shape and the vector's width.
#pragma once

#include "core/integers.hpp"

namespace LEVEL {

// The squarest tile that the registers hold loads the least for each product.
constexpr int kTileRows = 6, kTileVectors = kAccumulators / kTileRows;

template <class W>
constexpr int kPack = std::is_same_v<W, float> ? 1 : 2;

template <class X>
constexpr bool kFixed = std::is_same_v<X, Int16>;

// Where element (column, depth) lies among `columns` packed columns.
template <class W>
constexpr size_t packed_index(int column, int depth, int columns) {
  return (size_t(depth / kPack<W>) * columns + column) * kPack<W> + depth % kPack<W>;
}

// Loads a vector of columns in the operand's type. A pair widens to two vectors of floats, its parts.
template <class X, class W>
inline Vec widen(const W* stored, int part = 0) {
  if constexpr (std::is_same_v<W, X>) {
    return load(stored);
  } else if constexpr (kFixed<X>) {
    if constexpr (std::is_same_v<W, Int8>) return load_pairs(stored);
    return round_pairs(load(stored));
  } else {
    // Hides that both parts come from one address, or the pairs would be kept in spare registers
    // that the tile does not have.
    asm volatile("" : "+r"(stored));
    if constexpr (std::is_same_v<W, Int8>) return from_int16(load_pairs(stored), part);
    return from_bfloat16(load(stored), part);
  }
}

template <int Vectors>
inline void multiply_add(const float* x, const Vec (&stored)[Vectors], Vec (&sums)[Vectors]) {
  unroll<Vectors>([&](int v) { sums[v] = fma(splat(*x), stored[v], sums[v]); });
}

template <int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors];  // They are int32 for an operand of Int16.

  // Calls visit(sum, row, first column) for each vector of sums.
  template <class Visit>
  void each(const Visit& visit) {
    unroll<Rows>([&](int row) { unroll<Vectors>([&](int v) { visit(sums[row][v], row, v * kLanes); }); });
  }

  // Adds x[Rows][steps * kPack<W>] times the stored side. `stored(step, v)` gives the address of vector v's
  // columns. It is called once for each, so it may prefetch too.
  template <class W, class X, class Stored>
  void accumulate(const X* x, ptrdiff_t stride, int steps, const Stored& stored) {
    for (int step = 0; step < steps; ++step, x += kPack<W>) {
      const W* from[Vectors];
      unroll<Vectors>([&](int v) { from[v] = stored(step, v); });
      unroll<kPack<W> / kPack<X>>([&](int part) {
        Vec columns[Vectors];
        unroll<Vectors>([&](int v) { columns[v] = widen<X>(from[v], part); });
        unroll<Rows>([&](int row) { multiply_add(x + row * stride + part, columns, sums[row]); });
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
