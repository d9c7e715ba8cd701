// Products with a packed matrix.
#pragma once

#include <span>

#include "matmul/matrix.hpp"

namespace LEVEL {

constexpr int kLinearRows = kAccumulators / kPanelVectors;

constexpr int kBandBytes = 384 << 10;  // So many bytes of operands meet each panel in turn.

// Computes one panel's share of a slice of the product.
template <class W, class X>
struct PanelProduct {
  static constexpr int kStepBytes = kPanelColumns * kPack<W> * sizeof(W);
  static constexpr int kParts = kPack<W> / kPack<X>;

  const W* panel;
  int steps;
  int columns;         // So many of the panel's columns are stored.
  const float* start;  // The sums start from the bias, the output so far, or zero if this is null.
  ptrdiff_t start_stride;
  float* out;
  ptrdiff_t out_stride;

  void run(const Operand<X>* x, int rows, const W* next_panel) const {
    if (rows <= kLinearRows) {  // Memory sets the pace: stay a little ahead in the stream of weights.
      const char* ahead = reinterpret_cast<const char*>(panel) + 4096;
      with_constant<kLinearRows>(
          rows, [&]<int Rows>() { multiply<Rows, ceil_div(kStepBytes, 64)>(x, 0, ahead, kStepBytes); });
    } else {
      widened().multiply_tiles(x, rows, reinterpret_cast<const char*>(next_panel), kStepBytes / kParts);
    }
    if constexpr (kFixed<X>)
      for (int row = 0; row < rows; ++row)
        if (x[row].outlier_count) add_outliers(x[row], out + row * out_stride);
  }

  // The tiles take turns at fetching the next panel, which has `bytes` for each step of this one.
  void multiply_tiles(const Operand<X>* x, int rows, const char* ahead, int bytes) const {
    const int pace = ceil_div(bytes, ceil_div(rows, kLinearRows));
    for_row_tiles<kLinearRows>(rows, [&]<int Rows>(int first) {
      multiply<Rows, 1>(x, first, ahead, pace);
      ahead += steps * pace;
    });
  }

 private:
  const W* stored(ptrdiff_t step, int v) const {
    return panel + (step * kPanelColumns + v * kLanes) * kPack<W>;
  }

  // Widens the panel once, for many tiles. It is valid until this thread's next call.
  PanelProduct<X, X> widened() const {
    if constexpr (std::is_same_v<W, X>) {
      return *this;
    } else {
      thread_local Scratch scratch;
      Vec *wide = scratch.get<Vec>(size_t(steps) * kParts * kPanelVectors), *to = wide;
      const PanelProduct own = *this;  // The stores cannot change a copy.
      for (int step = 0; step < own.steps; ++step)
        for (int part = 0; part < kParts; ++part)
          for (int v = 0; v < kPanelVectors; ++v) *to++ = widen<X>(own.stored(step, v), part);
      return {
          reinterpret_cast<const X*>(wide), steps * kParts, columns, start, start_stride, out, out_stride};
    }
  }

  // Prefetches Lines cache lines a step from `ahead`, which moves on by `pace` bytes a step.
  template <int Rows, int Lines>
  [[gnu::noinline, gnu::flatten]] void multiply(const Operand<X>* x, int first, const char* ahead,
                                                ptrdiff_t pace) const {
    using Sums = Tile<Rows, kPanelVectors>;
    x += first;
    const auto accumulate = [&](Sums& tile, int begin, int end) {
      const auto words = [&](int step, int v) { return stored(begin + ptrdiff_t(step), v); };
      const auto prefetch = [&](int step) {
        unroll<Lines>([&](int i) { prefetch_to_l2(ahead + i * 64); });
        ahead += pace;
        // A step of two cache lines in fixed point is so short that even the L2 cache is late.
        if constexpr (kFixed<W> && kStepBytes == 128)
          unroll<kPanelVectors>([&](int v) { __builtin_prefetch(words(step + 8, v)); });
      };
      tile.template accumulate<W>(x->values + begin * kPack<W>, sizeof *x / sizeof(X), end - begin, words,
                                  prefetch);
    };
    Sums tile;
    tile.each([&](Vec& sum, int row, int column) {
      sum = start ? load(start + (first + row) * start_stride + column, columns - column) : Vec{};
    });
    if constexpr (kFixed<X>) {
      constexpr int kSteps = kStretch / kPack<W>;
      for (int step = 0; step < steps; step += kSteps) {
        Sums integers{};
        asm volatile("" : "+m"(tile));  // Leaves the registers to the integers.
        accumulate(integers, step, std::min(steps, step + kSteps));
        asm volatile("" : "+m"(tile));
        tile.each([&](Vec& sum, int row, int column) {
          sum = fma(to_floats(integers.sums[row][column / kLanes]), splat(x[row].units[step / kSteps]), sum);
        });
      }
    } else {
      accumulate(tile, 0, steps);
    }
    tile.each([&](Vec& sum, int row, int column) {
      store(out + (first + row) * out_stride + column, sum, columns - column);
    });
  }

  void add_outliers(const Operand<X>& x, float* sums) const {
    for (int column = 0; column < columns; column += kLanes) {
      Vec sum = load(sums + column, columns - column);
      for (const auto [index, value] : std::span(x.outliers, x.outlier_count))
        sum = fma(splat(value), from_int16(widen<X>(stored(index / 2, column / kLanes)), index % 2), sum);
      store(sums + column, sum, columns - column);
    }
  }
};

// out[rows][matrix.width()] = x[rows][depth] times the matrix, plus its bias, through its activation.
template <class W, class X>
void linear(Pool& pool, const Matrix<W, X>& matrix, const float* x, float* out, int rows) {
  if (rows == 0) return;
  // A slice has whole stretches, so that they are those that the weights' units were chosen for.
  const int slice = round_up(ceil_div(matrix.depth, ceil_div(matrix.depth, kSliceDepth)), kStretch);
  const int band_limit = kBandBytes / (std::min(slice, matrix.depth) * sizeof(X));
  const int band = round_up(ceil_div(rows, ceil_div(rows, band_limit)), kLinearRows);
  const int tiles = band / kLinearRows;
  const int panels = matrix.panels(), width = matrix.width(), outputs = matrix.panel_outputs();
  const bool activated = matrix.activation != Activation::none, sliced = slice < matrix.depth;
  thread_local Scratch operand_memory, shared_sums;
  Operand<X>* operands = operand_memory.get<Operand<X>>(rows);
  float* carried =
      activated && sliced ? shared_sums.get<float>(size_t(panels) * rows * kPanelColumns) : nullptr;

  for (int k = 0; k < matrix.depth; k += slice) {
    const int depth = std::min(slice, matrix.depth - k);
    pool.run_rows(rows, depth, [&](size_t row) { operands[row].read(x + row * matrix.depth + k, depth); });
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
      const PanelProduct<W, X> product{
          .panel = matrix.panel(panel, k),
          .steps = ceil_div(depth, kPack<W>),
          .columns = activated ? kPanelColumns : columns,
          .start = k > 0 ? sums : matrix.in_panel(matrix.scales ? nullptr : matrix.bias, panel, bias),
          .start_stride = k > 0 ? stride : 0,
          .out = sums,
          .out_stride = stride,
      };
      product.run(operands + first, count, matrix.panel((panel + 1) % panels, k));
      if (k + depth < matrix.depth) return;
      if (matrix.scales) matrix.rescale(panel, sums, count, stride, product.columns);
      if (activated)
        for (int row = 0; row < count; ++row, sums += stride, corner += width)
          activate(matrix.activation, sums, matrix.gated ? sums + outputs : nullptr, corner, columns);
    });
  }
}

}  // namespace LEVEL
