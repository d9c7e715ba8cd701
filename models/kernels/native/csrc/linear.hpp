// Packed weight matrices: products with them, and their rows as embeddings.
#pragma once

#include "pool.hpp"
#include "tile.hpp"

namespace LEVEL {

// A tall, narrow tile spreads the cost of widening over more rows. The dot product widens nothing.
#if defined(__AVX512BF16__)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kLinearRows = kAccumulators / kPanelVectors;

// Deeper products run in slices, so that a panel and a band of rows stay in the L2 cache together.
// Sums pass from slice to slice through the float32 output, which changes no bit.
constexpr int kSliceDepth = 2048;
constexpr int kBandBytes = 384 << 10;
// A constant, so that a tile reaches all its rows from one register; off a power of two, so that
// they fall in different cache sets.
constexpr int kOperandStride = kSliceDepth + 32;

// A [columns][depth] weight, stored as panels of kPanelColumns packed columns over zeroed memory.
template <class W>
struct Matrix {
  W* data;
  const float* bias;  // May be null.
  int columns, depth;

  int panels() const { return ceil_div(columns, kPanelColumns); }
  size_t panel_size() const { return size_t(round_up(depth, kPack<W>)) * kPanelColumns; }

  W& at(int column, int k) const {
    W* panel = data + column / kPanelColumns * panel_size();
    return panel[packed_index<W>(column % kPanelColumns, k, kPanelColumns)];
  }

  void pack(Pool& pool, const W* weight) const {
    pool.run(panels(), [&](int panel) {
      const int end = std::min(columns, (panel + 1) * kPanelColumns);
      for (int column = panel * kPanelColumns; column < end; ++column) {
        const W* from = weight + size_t(column) * depth;
        W* to = &at(column, 0);
        int k = 0;
        for (; k + kPack<W> <= depth; k += kPack<W>) std::memcpy(to + k * kPanelColumns, from + k, 4);
        if (k < depth) at(column, k) = from[k];
      }
    });
  }

  void add_row(int column, float* out) const {
    const W* from = &at(column, 0);
    for (int k = 0; k < depth; ++k) out[k] += float(from[packed_index<W>(0, k, kPanelColumns)]);
  }
};

// One panel's share of a slice of the product.
template <class W>
struct PanelProduct {
  static constexpr int kStepBytes = kPanelColumns * 4;

  const W* panel;
  int steps;
  int columns;         // Real ones from this panel's first; may exceed its width.
  const float* start;  // What the sums start from: the bias, the output so far, or null.
  ptrdiff_t start_stride;
  float* out;
  ptrdiff_t out_stride;

  // Prefetches Lines cache lines a step from `ahead`, which moves on by `pace` bytes a step.
  template <int Rows, int Lines>
  [[gnu::noinline, gnu::flatten]] void multiply(const Operand<W>* x, int first, const char* ahead,
                                                ptrdiff_t pace) const {
    Tile<Rows, kPanelVectors> tile{};
    if (start)
      tile.each([&](Vec& sum, int row, int column) {
        sum = load(start + (first + row) * start_stride + column, columns - column);
      });
    tile.template accumulate<W>(
        x + ptrdiff_t(first) * kOperandStride, kOperandStride, steps,
        [&](ptrdiff_t step, int v) { return panel + (step * kPanelColumns + v * kLanes) * kPack<W>; },
        [&](int step) { unroll<Lines>([&](int i) { prefetch_to_l2(ahead + step * pace + i * 64); }); });
    tile.each([&](Vec& sum, int row, int column) {
      store(out + (first + row) * out_stride + column, sum, columns - column);
    });
  }

  void run(const Operand<W>* x, int rows, const W* next_panel) const {
    constexpr int kLines = ceil_div(kStepBytes, 64);
    const int tiles = ceil_div(rows, kLinearRows);
    if (tiles == 1) {  // Memory sets the pace: stay a little ahead in the stream of weights.
      const char* ahead = reinterpret_cast<const char*>(panel) + 4096;
      return with_constant<kLinearRows>(rows,
                                        [&]<int Rows>() { multiply<Rows, kLines>(x, 0, ahead, kStepBytes); });
    }
    // The tiles take turns at fetching the next panel, a part each.
    const char* ahead = reinterpret_cast<const char*>(next_panel);
    const int pace = ceil_div(kStepBytes, tiles);
    for_row_tiles<kLinearRows>(rows, [&]<int Rows>(int first) {
      multiply<Rows, ceil_div(kLines, 2)>(x, first, ahead, pace);
      ahead += steps * pace;
    });
  }
};

// out[rows][columns] = x[rows][depth] times the matrix, plus its bias.
template <class W>
void linear(Pool& pool, const Matrix<W>& matrix, const float* x, float* out, int rows) {
  if (rows == 0) return;
  thread_local Scratch scratch;
  Operand<W>* operands = scratch.get<Operand<W>>(size_t(rows) * kOperandStride);
  const int slice = round_up(ceil_div(matrix.depth, ceil_div(matrix.depth, kSliceDepth)), 32);
  const int band_limit = kBandBytes / (slice * sizeof(Operand<W>));
  const int band = round_up(ceil_div(rows, ceil_div(rows, band_limit)), kLinearRows);
  const int panels = matrix.panels();

  for (int k = 0; k < matrix.depth; k += slice) {
    const int depth = std::min(slice, matrix.depth - k);
    pool.run_rows(rows, depth, [&](size_t row) {
      convert(operands + row * kOperandStride, x + row * matrix.depth + k, depth);
    });
    pool.run(ceil_div(rows, band) * panels, [&](int task) {
      const int first = task / panels * band, column = task % panels * kPanelColumns;
      float* corner = out + size_t(first) * matrix.columns + column;
      const PanelProduct<W> product{
          .panel = &matrix.at(column, k),
          .steps = ceil_div(depth, kPack<W>),
          .columns = matrix.columns - column,
          .start = k > 0 ? corner : (matrix.bias ? matrix.bias + column : nullptr),
          .start_stride = k > 0 ? matrix.columns : 0,
          .out = corner,
          .out_stride = matrix.columns,
      };
      product.run(operands + size_t(first) * kOperandStride, std::min(band, rows - first),
                  &matrix.at((task + 1) % panels * kPanelColumns, k));
    });
  }
}

}  // namespace LEVEL
