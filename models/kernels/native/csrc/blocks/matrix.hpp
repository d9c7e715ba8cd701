// A block-quantised matrix, packed for its product, and its rows as embeddings.
#pragma once

#include "blocks/record.hpp"
#include "matmul/panels.hpp"

namespace LEVEL {

struct BlockMatrix : Panels {
  BlockFormat format;
  char* data;
  const int32_t* order;  // Unless it is null, weight k multiplies input order[k].
  bool fixed_point;      // The inputs may be rounded.
  RecordLayout layout{format, depth};

  int stretches() const { return ceil_div(depth, kStretch); }
  int inputs(int stretch) const { return std::min(kStretch, depth - stretch * kStretch); }
  size_t size() const { return panels() * kTileVectors * layout.strip_bytes; }

  char* at(ptrdiff_t strip, int stretch) const {
    return data + strip * layout.strip_bytes + stretch * layout.record_bytes;
  }

  template <int Strips>
  Records<Strips> records(ptrdiff_t first_strip, int stretch) const {
    return {format, layout, at(first_strip, stretch), layout.strip_bytes, inputs(stretch)};
  }

  // Takes the format's tensors, with null for those that it lacks.
  void pack(Pool& pool, const std::array<const char*, kFields>& tensors) const {
    pool.run(panels(), [&](int panel) {
      each_column(panel, [&](int place, size_t column) {
        char* strip = at(panel * kTileVectors + place / kLanes, 0);
        pack_values(tensors[kValues] + column * (depth / 8 * format.bits), strip, place % kLanes);
        for (int field = 0; field < kValues; ++field)
          if (tensors[field]) pack_factors(Field(field), tensors[field], column, strip, place % kLanes);
      });
    });
  }

  void add_row(int column, float* out) const {
    Vec weights[kStretch];
    for (int stretch = 0; stretch < stretches(); ++stretch, out += kStretch) {
      decode(records<1>(column / kLanes, stretch), weights, 1);
      for (int k = 0; k < inputs(stretch); ++k) out[k] += weights[k][column % kLanes];
    }
  }

 private:
  void pack_values(const char* from, char* strip, int lane) const {
    for (int stretch = 0; stretch < stretches(); ++stretch) {
      char* to = strip + stretch * layout.record_bytes + layout.sections[kValues].start + 4 * lane;
      for (int words = inputs(stretch) / kBlock * format.bits; words--; from += 4, to += sizeof(Vec))
        std::memcpy(to, from, 4);
    }
  }

  void pack_factors(Field field, const char* tensor, size_t column, char* strip, int lane) const {
    const auto [start, size, stored_inputs] = layout.sections[field];
    const int given_inputs = field < kSubscales ? format.group : format.subgroup;
    const char* row = tensor + column * ceil_div(depth, given_inputs) * size;
    for (int stretch = 0; stretch < stretches(); ++stretch) {
      char* to = strip + stretch * layout.record_bytes + start + lane * size;
      for (int k = 0; k < inputs(stretch); k += stored_inputs, to += size * kLanes) {
        const char* from = row + (stretch * kStretch + k) / given_inputs * size;
        size == 1   ? std::memcpy(to, from, 1)
        : size == 2 ? std::memcpy(to, from, 2)
                    : std::memcpy(to, from, 4);
      }
    }
  }
};

}  // namespace LEVEL
