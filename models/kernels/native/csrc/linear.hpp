// Packed weight matrices: products with them, and their rows as embeddings.
#pragma once

#include "pool.hpp"
#include "rowwise.hpp"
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
// Sums pass from slice to slice in float32, which changes no bit.
constexpr int kSliceDepth = 2048;
constexpr int kBandBytes = 384 << 10;
// A constant, so that a tile reaches all its rows from one register; off a power of two, so that
// they fall in different cache sets.
constexpr int kOperandStride = kSliceDepth + 32;

// A [columns][depth] weight, stored as panels of kPanelColumns packed columns over zeroed memory.
// If it is gated, each panel holds some gates and then their values.
template <class W>
struct Matrix {
  W* data;
  const float* bias;  // May be null.
  int columns, depth;
  Activation activation;
  bool gated;
  const float* scales;  // Of each column, if W is Int8.

  int width() const { return columns >> gated; }
  int panels() const { return ceil_div(columns, kPanelColumns); }
  int panel_outputs() const { return kPanelColumns >> gated; }
  size_t panel_size() const { return size_t(round_up(depth, kPack<W>)) * kPanelColumns; }
  W* panel(int index, int k) const { return data + index * panel_size() + size_t(k) * kPanelColumns; }

  // Calls visit(place in the panel, column) for the panel's columns.
  template <class Visit>
  void each_column(int panel, const Visit& visit) const {
    const int outputs = panel_outputs(), first = panel * outputs, count = std::min(outputs, width() - first);
    for (int half = 0; half <= gated; ++half)
      for (int i = 0; i < count; ++i) visit(half * outputs + i, half * width() + first + i);
  }

  // A value for each column, such as its bias, in the panel's order.
  const float* in_panel(const float* values, int panel, float (&room)[kPanelColumns]) const {
    if (!values) return nullptr;
    std::fill_n(room, kPanelColumns, 0.0f);
    each_column(panel, [&](int place, int column) { room[place] = values[column]; });
    return room;
  }

  // Turns the sums of an int8 panel into its products.
  void rescale(int panel, float* sums, int rows, int stride, int count) const {
    float scale[kPanelColumns], shift[kPanelColumns] = {};
    in_panel(scales, panel, scale);
    in_panel(bias, panel, shift);
    for (; rows > 0; --rows, sums += stride)
      for (int i = 0; i < count; i += kLanes)
        store(sums + i, fma(load(sums + i, count - i), load(scale + i), load(shift + i)), count - i);
  }

  void pack(Pool& pool, const W* weight) const {
    pool.run(panels(), [&](int index) {
      each_column(index, [&](int place, size_t column) {
        const W* from = weight + column * depth;
        W* to = panel(index, 0) + place * kPack<W>;
        int k = 0;
        for (; k + kPack<W> <= depth; k += kPack<W>)
          std::memcpy(to + k * kPanelColumns, from + k, kPack<W> * sizeof(W));
        if (k < depth) to[k * kPanelColumns] = from[k];
      });
    });
  }

  void add_row(int column, float* out) const {
    const W* from = panel(column / kPanelColumns, 0) + column % kPanelColumns * kPack<W>;
    const float scale = scales ? scales[column] : 1;
    for (int k = 0; k < depth; ++k) out[k] += scale * float(from[packed_index<W>(0, k, kPanelColumns)]);
  }
};

// One panel's share of a slice of the product.
template <class W>
struct PanelProduct {
  static constexpr int kStepBytes = kPanelColumns * kPack<W> * sizeof(W);
  static constexpr bool kWidens = !std::is_same_v<W, Operand<W>>;
  // From so many tiles on, the first keeps the widened panel for the others. Widening is exact.
  static constexpr int kTilesToKeep = std::is_same_v<W, Int8> ? 2 : 6;

  const W* panel;
  int steps;
  int columns;         // How many of the panel's are stored.
  const float* start;  // What the sums start from: the bias, the output so far, or null.
  ptrdiff_t start_stride;
  float* out;
  ptrdiff_t out_stride;

  // Prefetches Lines cache lines a step from `ahead`, which moves on by `pace` bytes a step.
  template <int Rows, int Lines, bool Keep = false>
  [[gnu::noinline, gnu::flatten]] void multiply(const Operand<W>* x, int first, const char* ahead,
                                                ptrdiff_t pace, Vec* kept = nullptr) const {
    Tile<Rows, kPanelVectors> tile{};
    if (start)
      tile.each([&](Vec& sum, int row, int column) {
        sum = load(start + (first + row) * start_stride + column, columns - column);
      });
    tile.template accumulate<W, Keep>(
        x + ptrdiff_t(first) * kOperandStride, kOperandStride, steps,
        [&](ptrdiff_t step, int v) { return panel + (step * kPanelColumns + v * kLanes) * kPack<W>; },
        [&](int step) { unroll<Lines>([&](int i) { prefetch_to_l2(ahead + step * pace + i * 64); }); }, kept);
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
    return {reinterpret_cast<const Operand<W>*>(kept),
            steps * kParts<W>,
            columns,
            start,
            start_stride,
            out,
            out_stride};
  }
};

// out[rows][matrix.width()] = x[rows][depth] times the matrix, plus its bias, through its activation.
template <class W>
void linear(Pool& pool, const Matrix<W>& matrix, const float* x, float* out, int rows) {
  if (rows == 0) return;
  const int slice = round_up(ceil_div(matrix.depth, ceil_div(matrix.depth, kSliceDepth)), 32);
  const int band_limit = kBandBytes / (slice * sizeof(Operand<W>));
  const int band = round_up(ceil_div(rows, ceil_div(rows, band_limit)), kLinearRows);
  const int tiles = band / kLinearRows;
  const int panels = matrix.panels(), width = matrix.width(), outputs = matrix.panel_outputs();
  const bool activated = matrix.activation != Activation::none, sliced = slice < matrix.depth;
  thread_local Scratch operand_memory, shared_sums, own_sums;
  Operand<W>* operands = operand_memory.get<Operand<W>>(size_t(rows) * kOperandStride);
  float* carried =
      activated && sliced ? shared_sums.get<float>(size_t(panels) * rows * kPanelColumns) : nullptr;

  for (int k = 0; k < matrix.depth; k += slice) {
    const int depth = std::min(slice, matrix.depth - k);
    pool.run_rows(rows, depth, [&](size_t row) {
      convert(operands + row * kOperandStride, x + row * matrix.depth + k, depth);
    });
    pool.run_evenly(ceil_div(rows, band) * panels, tiles, [&](int task, int begin, int end) {
      const int panel = task % panels, top = task / panels * band, height = std::min(band, rows - top);
      const int first = top + height * begin / tiles, count = top + height * end / tiles - first;
      if (count == 0) return;
      const int columns = std::min(outputs, width - panel * outputs);
      float* corner = out + size_t(first) * width + panel * outputs;
      // Sums that await their activation stay in this core's cache, unless a later slice needs them.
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
