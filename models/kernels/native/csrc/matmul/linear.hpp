// Products with a packed matrix.
#pragma once

#include "matmul/matrix.hpp"

namespace LEVEL {

constexpr int kLinearRows = kAccumulators / kPanelVectors;

// Deeper products run in slices, so that a panel and a band of rows stay in the L2 cache together.
// Sums pass from slice to slice in float32, which changes no bit.
constexpr int kSliceDepth = 2048;
constexpr int kBandBytes = 384 << 10;
// The stride is a constant, so that a tile reaches all its rows from one register. It is off a power
// of two, so that they fall in different cache sets.
constexpr int kOperandStride = kSliceDepth + 32;

template <class W>
constexpr bool kFixed = std::is_same_v<Operand<W>, Int16>;

// A row of fixed-point operands has its units behind it.
static_assert(kSliceDepth / kStretch * sizeof(float) <= (kOperandStride - kSliceDepth) * sizeof(Int16));
inline float* units_of(const Int16* row) { return (float*)(row + kSliceDepth); }

// Computes one panel's share of a slice of the product.
template <class W>
struct PanelProduct {
  static constexpr int kStepBytes = kPanelColumns * kPack<W> * sizeof(W);
  static constexpr bool kWidens = !std::is_same_v<W, Operand<W>>;
  // From so many tiles on, the first keeps the widened panel for the others. Widening is exact.
  static constexpr int kTilesToKeep = std::is_same_v<W, Int8> ? 2 : 6;

  const W* panel;
  int steps;
  int columns;         // So many of the panel's columns are stored.
  const float* start;  // The sums start from the bias, the output so far, or zero if this is null.
  ptrdiff_t start_stride;
  float* out;
  ptrdiff_t out_stride;

  // Prefetches Lines cache lines a step from `ahead`, which moves on by `pace` bytes a step.
  template <int Rows, int Lines, bool Keep = false>
  [[gnu::noinline, gnu::flatten]] void multiply(const Operand<W>* x, int first, const char* ahead,
                                                ptrdiff_t pace, Vec* kept = nullptr) const {
    using Sums = Tile<Rows, kPanelVectors>;
    x += ptrdiff_t(first) * kOperandStride;
    const auto accumulate = [&](Sums& tile, int begin, int end) {
      const W* words = panel + ptrdiff_t(begin) * kPanelColumns * kPack<W>;
      const auto stored = [&](ptrdiff_t step, int v) {
        return words + (step * kPanelColumns + v * kLanes) * kPack<W>;
      };
      const auto prefetch = [&](int step) {
        unroll<Lines>([&](int i) { prefetch_to_l2(ahead + i * 64); });
        ahead += pace;
        // A step of fixed point is so short that even the L2 cache is late.
        if constexpr (std::is_same_v<W, Int16>)
          unroll<kPanelVectors>([&](int v) { __builtin_prefetch(stored(step + 8, v)); });
      };
      tile.template accumulate<W, Keep>(x + begin * kPack<W>, kOperandStride, end - begin, stored, prefetch,
                                        Keep ? kept + begin * kParts<W> * kPanelVectors : nullptr);
    };
    Sums tile;
    tile.each([&](Vec& sum, int row, int column) {
      sum = start ? load(start + (first + row) * start_stride + column, columns - column) : Vec{};
    });
    if constexpr (kFixed<W>) {
      constexpr int kSteps = kStretch / kPack<W>;
      for (int step = 0; step < steps; step += kSteps) {
        Sums integers{};
        asm volatile("" : "+m"(tile));  // Leaves the registers to the integers.
        accumulate(integers, step, std::min(steps, step + kSteps));
        asm volatile("" : "+m"(tile));
        tile.each([&](Vec& sum, int row, int column) {
          const Vec stretch = __builtin_convertvector((Ints)integers.sums[row][column / kLanes], Vec);
          sum = fma(stretch, splat(units_of(x + row * kOperandStride)[step / kSteps]), sum);
        });
      }
    } else {
      accumulate(tile, 0, steps);
    }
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
    constexpr int kShare = ceil_div(kLines, 2);
    const char* ahead = reinterpret_cast<const char*>(next_panel);
    const int pace = ceil_div(kStepBytes, tiles);
    thread_local Scratch scratch;
    const bool keep = kWidens && tiles >= kTilesToKeep;
    Vec* kept = keep ? scratch.get<Vec>(size_t(steps) * kParts<W> * kPanelVectors) : nullptr;
    for_row_tiles<kLinearRows>(rows, [&]<int Rows>(int first) {
      if (!keep)
        multiply<Rows, kShare>(x, first, ahead, pace);
      else if (first == 0)
        multiply<Rows, kShare, kWidens>(x, first, ahead, pace, kept);
      else
        widened(kept).template multiply<Rows, kShare>(x, first, ahead, ceil_div(pace, kParts<W>));
      ahead += steps * pace;
    });
  }

  PanelProduct<Operand<W>> widened(const Vec* kept) const {
    const auto* words = reinterpret_cast<const Operand<W>*>(kept);
    return {words, steps * kParts<W>, columns, start, start_stride, out, out_stride};
  }
};

// out[rows][matrix.width()] = x[rows][depth] times the matrix, plus its bias, through its activation.
template <class W>
void linear(Pool& pool, const Matrix<W>& matrix, const float* x, float* out, int rows) {
  if (rows == 0) return;
  // A slice has whole stretches, so that they are those that the weights' units were chosen for.
  const int slice = round_up(ceil_div(matrix.depth, ceil_div(matrix.depth, kSliceDepth)), kStretch);
  const int band_limit = kBandBytes / (std::min(slice, matrix.depth) * sizeof(Operand<W>));
  const int band = round_up(ceil_div(rows, ceil_div(rows, band_limit)), kLinearRows);
  const int tiles = band / kLinearRows;
  const int panels = matrix.panels(), width = matrix.width(), outputs = matrix.panel_outputs();
  const bool activated = matrix.activation != Activation::none, sliced = slice < matrix.depth;
  thread_local Scratch operand_memory, shared_sums;
  Operand<W>* operands = operand_memory.get<Operand<W>>(size_t(rows) * kOperandStride);
  float* carried =
      activated && sliced ? shared_sums.get<float>(size_t(panels) * rows * kPanelColumns) : nullptr;

  for (int k = 0; k < matrix.depth; k += slice) {
    const int depth = std::min(slice, matrix.depth - k);
    pool.run_rows(rows, depth, [&](size_t row) {
      Operand<W>* to = operands + row * kOperandStride;
      if constexpr (kFixed<W>)
        to_fixed(to, units_of(to), x + row * matrix.depth + k, depth);
      else
        convert(to, x + row * matrix.depth + k, depth);
    });
    pool.run_evenly(ceil_div(rows, band) * panels, tiles, [&](int task, int begin, int end) {
      const int panel = task % panels, top = task / panels * band, height = std::min(band, rows - top);
      const int first = top + height * begin / tiles, count = top + height * end / tiles - first;
      if (count == 0) return;
      const int columns = std::min(outputs, width - panel * outputs);
      float* corner = out + size_t(first) * width + panel * outputs;
      // Sums that await their activation stay in this core's cache, unless a later slice needs them.
      thread_local Scratch own_sums;
      float* sums = !activated ? corner
                    : sliced   ? carried + (size_t(panel) * rows + first) * kPanelColumns
                               : own_sums.get<float>(band * kPanelColumns);
      const int stride = activated ? kPanelColumns : width;
      float bias[kPanelColumns];
      const PanelProduct<W> product{
          .panel = matrix.panel(panel, k),
          .steps = ceil_div(depth, kPack<W>),
          .columns = activated ? kPanelColumns : columns,
          .start = k > 0 ? sums : matrix.in_panel(matrix.scales ? nullptr : matrix.bias, panel, bias),
          .start_stride = k > 0 ? stride : 0,
          .out = sums,
          .out_stride = stride,
      };
      product.run(operands + size_t(first) * kOperandStride, count, matrix.panel((panel + 1) % panels, k));
      if (k + depth < matrix.depth) return;
      if (matrix.scales) matrix.rescale(panel, sums, count, stride, product.columns);
      if (activated)
        for (int row = 0; row < count; ++row, sums += stride, corner += width)
          activate(matrix.activation, sums, matrix.gated ? sums + outputs : nullptr, corner, columns);
    });
  }
}

}  // namespace LEVEL
