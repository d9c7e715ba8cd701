// How a matrix's columns are cut into panels, and how a panel's sums become outputs.
#pragma once

#include "core/pool.hpp"
#include "core/tile.hpp"
#include "rowwise.hpp"

namespace LEVEL {

constexpr int kPanelColumns = kTileVectors * kLanes;
constexpr int kBandBytes = 384 << 10;  // So many bytes of operands meet each panel in turn.

// One row's sums for the columns of a panel.
using PanelSums = Vec[kTileVectors];

// A [columns][depth] weight is stored as panels of kPanelColumns columns, over zeroed memory. If it is gated,
// each panel holds some gates and then their values. A panel has a strip of packed columns for each vector of
// a tile, since a core reads several long streams faster than one.
struct Panels {
  const float* bias;  // May be null.
  int columns, depth;
  Activation activation;
  bool gated;

  int width() const { return gated ? columns / 2 : columns; }
  int panels() const { return ceil_div(columns, kPanelColumns); }
  int panel_outputs() const { return gated ? kPanelColumns / 2 : kPanelColumns; }

  // Calls visit(place in the panel, column) for the panel's columns.
  template <class Visit>
  void each_column(int panel, const Visit& visit) const {
    const int outputs = panel_outputs(), first = panel * outputs, count = std::min(outputs, width() - first);
    for (int half = 0; half < (gated ? 2 : 1); ++half)
      for (int i = 0; i < count; ++i) visit(half * outputs + i, half * width() + first + i);
  }

  // Returns vector v of a panel from a value for each column, such as its bias, or else from `absent`.
  Vec in_panel(const float* values, int panel, int v, float absent) const {
    if (!values) return splat(absent);
    const int outputs = panel_outputs(), first = panel * outputs + v * kLanes % outputs;
    return load(values + v * kLanes / outputs * width() + first, width() - first);
  }

  // Shares a product among the threads, by panels and by even bands of at most about `band_limit` rows.
  // Calls task(panel, first row, row count).
  template <class Task>
  void run_bands(Pool& pool, int rows, int band_limit, const Task& task) const {
    const int band = round_up(ceil_div(rows, ceil_div(rows, band_limit)), kTileRows);
    const int tiles = band / kTileRows, count = panels();
    pool.run_evenly(ceil_div(rows, band) * count, tiles, [&](int index, int begin, int end) {
      const int top = index / count * band, height = std::min(band, rows - top);
      const int first = top + height * begin / tiles, last = top + height * end / tiles;
      if (first < last) task(index % count, first, last - first);
    });
  }
};

// Where a product goes: rows that start `stride` floats apart.
struct Destination {
  float* data;
  size_t stride;
};

// Turns a panel's sums into outputs: it applies their scales, their biases and the activation.
class PanelOutput {
 public:
  [[gnu::noinline]] PanelOutput(const Panels& matrix, const float* scales, int panel, Destination out)
      : out_(out.data + panel * matrix.panel_outputs()),
        stride_(out.stride),
        columns_(std::min(matrix.panel_outputs(), matrix.width() - panel * matrix.panel_outputs())),
        activation_(matrix.activation),
        gated_(matrix.gated) {
    for (int v = 0; v < kTileVectors; ++v) {
      scales_[v] = matrix.in_panel(scales, panel, v, 1);
      biases_[v] = matrix.in_panel(matrix.bias, panel, v, 0);
    }
  }

  // Stores that miss the cache would hold up the next tile's.
  void prefetch(size_t first, int rows) const {
    for (size_t row = first; row < first + rows; ++row)
      for (int i = 0; i < columns_; i += 16) __builtin_prefetch(out_ + row * stride_ + i, 1);
  }

  [[gnu::flatten]] void write(const PanelSums* sums, size_t first, int rows) const {
    float* to = out_ + first * stride_;
    for (int row = 0; row < rows; ++row, to += stride_) {
      const auto product = [&](int v) { return fma(sums[row][v], scales_[v], biases_[v]); };
      for (int v = 0; v * kLanes < columns_; ++v) {
        const Vec y = activate(activation_, product(v));
        store(to + v * kLanes, gated_ ? y * product(v + kTileVectors / 2) : y, columns_ - v * kLanes);
      }
    }
  }

  // These two keep unfinished sums in the output's place.
  [[gnu::noinline]] void save(const PanelSums* sums, size_t first, int rows) const {
    for (int row = 0; row < rows; ++row)
      for (int i = 0; i < columns_; i += kLanes)
        store(out_ + (first + row) * stride_ + i, sums[row][i / kLanes], columns_ - i);
  }

  [[gnu::noinline]] void restore(PanelSums* sums, size_t first, int rows) const {
    for (int row = 0; row < rows; ++row)
      for (int i = 0; i < kPanelColumns; i += kLanes)
        sums[row][i / kLanes] = load(out_ + (first + row) * stride_ + i, columns_ - i);
  }

 private:
  float* const out_;
  const size_t stride_;
  const int columns_;
  const Activation activation_;
  const bool gated_;
  PanelSums scales_, biases_;
};

}  // namespace LEVEL
