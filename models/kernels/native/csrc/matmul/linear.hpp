// Products with a packed matrix.
#pragma once

#include <span>

#include "matmul/matrix.hpp"

namespace LEVEL {

constexpr int kBandBytes = 384 << 10;  // So many bytes of operands meet each panel in turn.

// One row's sums for the columns of a panel.
using PanelSums = Vec[kTileVectors];

// A slice of a panel of weights, which tiles of operands are multiplied by.
template <class W, class X>
struct PanelSlice {
  static constexpr int kStepBytes = kPanelColumns * kPack<W> * sizeof(W);
  static constexpr int kParts = kPack<W> / kPack<X>;

  const W* weights;
  int steps;

  const W* at(ptrdiff_t step, int v) const {
    return weights + (step * kPanelColumns + v * kLanes) * kPack<W>;
  }

  // Widens the slice once, for many tiles. The result is valid until this thread's next call.
  PanelSlice<X, X> widened() const {
    if constexpr (std::is_same_v<W, X>) {
      return *this;
    } else {
      thread_local Scratch scratch;
      Vec *wide = scratch.get<Vec>(size_t(steps) * kParts * kTileVectors), *to = wide;
      const PanelSlice own = *this;  // The stores cannot change a copy.
      for (int step = 0; step < own.steps; ++step)
        for (int part = 0; part < kParts; ++part)
          for (int v = 0; v < kTileVectors; ++v) *to++ = widen<X>(own.at(step, v), part);
      return {reinterpret_cast<const X*>(wide), steps * kParts};
    }
  }

  // Adds Rows rows' products to their sums. It prefetches Lines cache lines a step from `ahead`, which moves
  // on by `pace` bytes a step.
  template <int Rows, int Lines>
  [[gnu::noinline, gnu::flatten]] void multiply(const Operand<X>* x, PanelSums* sums, const char* ahead,
                                                ptrdiff_t pace) const {
    const PanelSlice own = *this;
    const int stretch = kFixed<X> ? kStretch / kPack<W> : steps;
    for (int first = 0; first < own.steps; first += stretch) {
      Tile<Rows, kTileVectors> tile{};
      if constexpr (!kFixed<X>)
        tile.each([&](Vec& sum, int row, int column) { sum = sums[row][column / kLanes]; });
      tile.template accumulate<W>(x->values + first * kPack<W>, sizeof *x / sizeof(X),
                                  std::min(stretch, own.steps - first), [&](ptrdiff_t step, int v) {
                                    if (v == 0) {
                                      unroll<Lines>([&](int i) { prefetch_to_l2(ahead + i * 64); });
                                      ahead += pace;
                                    }
                                    return own.at(first + step, v);
                                  });
      tile.each([&](Vec& sum, int row, int column) {
        Vec& total = sums[row][column / kLanes];
        if constexpr (kFixed<X>)
          total = fma(to_floats(sum), splat(x[row].units[first / stretch]), total);
        else
          total = sum;
      });
    }
    if constexpr (kFixed<X>)
      for (int row = 0; row < Rows; ++row)
        if (x[row].outlier_count) [[unlikely]]
          add_outliers(x[row], sums[row]);
  }

  [[gnu::noinline]] void add_outliers(const Operand<X>& x, PanelSums& sums) const {
    for (const auto& outlier : std::span(x.outliers, x.outlier_count))
      for (int v = 0; v < kTileVectors; ++v) {
        const Vec weights = from_int16(widen<X>(at(outlier.index / 2, v)), outlier.index % 2);
        sums[v] = fma(splat(outlier.value), weights, sums[v]);
      }
  }
};

// Turns a panel's sums into outputs: it applies their scales, their biases and the activation.
class PanelOutput {
 public:
  template <class Matrix>
  PanelOutput(const Matrix& matrix, int panel, float* out)
      : out_(out + panel * matrix.panel_outputs()),
        width_(matrix.width()),
        columns_(std::min(matrix.panel_outputs(), width_ - panel * matrix.panel_outputs())),
        activation_(matrix.activation),
        gated_(matrix.gated) {
    for (int v = 0; v < kTileVectors; ++v) {
      scales_[v] = matrix.in_panel(matrix.scales, panel, v, 1);
      biases_[v] = matrix.in_panel(matrix.bias, panel, v, 0);
    }
  }

  // Stores that miss the cache would hold up the next tile's.
  void prefetch(size_t first, int rows) const {
    for (size_t row = first; row < first + rows; ++row)
      for (int i = 0; i < columns_; i += 16) __builtin_prefetch(out_ + row * width_ + i, 1);
  }

  [[gnu::flatten]] void write(const PanelSums* sums, size_t first, int rows) const {
    float* to = out_ + first * width_;
    for (int row = 0; row < rows; ++row, to += width_) {
      const auto product = [&](int v) { return fma(sums[row][v], scales_[v], biases_[v]); };
      for (int v = 0; v * kLanes < columns_; ++v) {
        const Vec y = activate(activation_, product(v));
        store(to + v * kLanes, gated_ ? y * product(v + kTileVectors / 2) : y, columns_ - v * kLanes);
      }
    }
  }

 private:
  float* const out_;
  const int width_, columns_;
  const Activation activation_;
  const bool gated_;
  PanelSums scales_, biases_;
};

// out[rows][matrix.width()] = x[rows][depth] times the matrix, plus its bias, through its activation.
template <class W, class X>
void linear(Pool& pool, const Matrix<W, X>& matrix, const float* x, float* out, int rows) {
  using Slice = PanelSlice<W, X>;
  if (rows == 0) return;
  // A slice has whole stretches, so that they are those that the weights' units were chosen for.
  const int slice = round_up(ceil_div(matrix.depth, ceil_div(matrix.depth, kSliceDepth)), kStretch);
  const int band_limit = kBandBytes / (std::min(slice, matrix.depth) * sizeof(X));
  const int band = round_up(ceil_div(rows, ceil_div(rows, band_limit)), kTileRows);
  const int band_tiles = band / kTileRows, panels = matrix.panels();
  thread_local Scratch operand_memory, carried_memory;
  Operand<X>* operands = operand_memory.get<Operand<X>>(rows);
  // Sums pass from slice to slice here.
  PanelSums* carried = slice < matrix.depth ? carried_memory.get<PanelSums>(size_t(panels) * rows) : nullptr;

  for (int k = 0; k < matrix.depth; k += slice) {
    const int depth = std::min(slice, matrix.depth - k);
    const bool last = k + depth == matrix.depth;
    pool.run_rows(rows, depth, [&](size_t row) { operands[row].read(x + row * matrix.depth + k, depth); });
    pool.run_evenly(ceil_div(rows, band) * panels, band_tiles, [&](int task, int begin, int end) {
      const int panel = task % panels, top = task / panels * band, height = std::min(band, rows - top);
      const int first = top + height * begin / band_tiles, count = top + height * end / band_tiles - first;
      if (count == 0) return;
      const Slice weights{matrix.panel(panel, k), ceil_div(depth, kPack<W>)};
      const PanelOutput output(matrix, panel, out);

      const auto run_tile = [&]<int Rows, int Lines>(const auto& source, int row, const char* ahead,
                                                     int pace) {
        PanelSums own[Rows];
        PanelSums* sums = carried ? carried + size_t(panel) * rows + row : own;
        if (k == 0) std::memset(sums, 0, sizeof own);
        if (last) output.prefetch(row, Rows);
        source.template multiply<Rows, Lines>(operands + row, sums, ahead, pace);
        if (last) output.write(sums, row, Rows);
      };
      constexpr int kStepLines = ceil_div(Slice::kStepBytes, 64);
      if (count <= kTileRows) {  // Memory sets the pace: stay a little ahead in the stream of weights.
        const char* ahead = reinterpret_cast<const char*>(weights.weights) + 4096;
        return with_constant<kTileRows>(count, [&]<int Rows>() {
          run_tile.template operator()<Rows, kStepLines>(weights, first, ahead, Slice::kStepBytes);
        });
      }
      // The tiles take turns at fetching the next panel, a part each.
      const PanelSlice<X, X> wide = weights.widened();
      const char* ahead = reinterpret_cast<const char*>(matrix.panel((panel + 1) % panels, k));
      const int pace = ceil_div(Slice::kStepBytes / Slice::kParts, ceil_div(count, kTileRows));
      for_row_tiles<kTileRows>(count, [&]<int Rows>(int row) {
        if (pace > 64)
          run_tile.template operator()<Rows, ceil_div(kTileVectors * kLanes, 32)>(wide, first + row, ahead,
                                                                                  pace);
        else
          run_tile.template operator()<Rows, 1>(wide, first + row, ahead, pace);
        ahead += wide.steps * pace;
      });
    });
  }
}

}  // namespace LEVEL
