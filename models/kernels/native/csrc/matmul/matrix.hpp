// Weight matrices, packed for their product, and their rows as embeddings.
#pragma once

#include "core/pool.hpp"
#include "core/tile.hpp"
#include "matmul/operand.hpp"
#include "rowwise.hpp"

namespace LEVEL {

constexpr int kPanelColumns = kTileVectors * kLanes;

// A [columns][depth] weight is stored as panels of kPanelColumns columns, over zeroed memory. If it is gated,
// each panel holds some gates and then their values. A panel has a strip of packed columns for each vector of
// a tile, since a core reads several long streams faster than one. X is the type that it is multiplied in.
//
// In fixed point, bfloat16 weights count a unit for each column. They are rounded to Int16 as they are
// packed or, if they have to be read back as they were, each time that they are multiplied.
template <class W, class X>
struct Matrix {
  W* data;
  const float* bias;  // May be null.
  int columns, depth;
  Activation activation;
  bool gated;
  float* scales;  // Each column has one, for int8 and in fixed point.

  int width() const { return gated ? columns / 2 : columns; }
  int panels() const { return ceil_div(columns, kPanelColumns); }
  int panel_outputs() const { return gated ? kPanelColumns / 2 : kPanelColumns; }
  size_t strip_size() const { return size_t(round_up(depth, kPack<W>)) * kLanes; }
  size_t size() const { return panels() * kTileVectors * strip_size(); }
  W* panel(int index, int k) const { return data + index * kTileVectors * strip_size() + size_t(k) * kLanes; }
  W* column_at(int index, int place) const {
    return panel(index, 0) + place / kLanes * strip_size() + place % kLanes * kPack<W>;
  }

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

  // The weights are given in the stored type, or in bfloat16 for Int16.
  using Given = std::conditional_t<std::is_same_v<W, Int16>, BFloat16, W>;

  void pack(Pool& pool, const Given* weight) const {
    pool.run(panels(), [&](int index) {
      each_column(index, [&](int place, size_t column) {
        const W* from = as_stored(weight + column * depth, column);
        W* to = column_at(index, place);
        int k = 0;
        for (; k + kPack<W> <= depth; k += kPack<W>)
          std::memcpy(to + k * kLanes, from + k, kPack<W> * sizeof(W));
        if (k < depth) to[k * kLanes] = from[k];
      });
    });
  }

  // Returns a column of weights as it is stored. It is valid until this thread's next call.
  const W* as_stored(const Given* weights, size_t column) const {
    if constexpr (kFixed<X> && std::is_same_v<Given, BFloat16>) {
      thread_local Scratch float_memory, stored_memory;
      float* floats = float_memory.get<float>(depth);
      W* stored = stored_memory.get<W>(depth + Lanes::kCount);
      std::transform(weights, weights + depth, floats, [](Given weight) { return float(weight); });
      float unit = 0;
      for (int k = 0; k < depth && !std::isnan(unit); k += kStretch)
        unit = std::max(stretch_unit(floats + k, std::min(kStretch, depth - k)), unit);
      scales[column] = unit;
      if constexpr (std::is_same_v<W, Int16>)
        convert(stored, floats, depth, 1 / unit);
      else
        std::transform(floats, floats + depth, stored,
                       [by = 1 / unit](float x) { return W::truncated(x * by); });
      return stored;
    } else {
      return weights;
    }
  }

  void add_row(int column, float* out) const {
    const W* from = column_at(column / kPanelColumns, column % kPanelColumns);
    const float scale = scales ? scales[column] : 1;
    for (int k = 0; k < depth; ++k) out[k] += scale * float(from[packed_index<W>(0, k, kLanes)]);
  }
};

}  // namespace LEVEL
