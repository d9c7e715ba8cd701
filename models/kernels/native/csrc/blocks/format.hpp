// Mirrors `Blocks` in models/quantization/blocks.py, and says how its tensors are interleaved.
#pragma once

#include <array>
#include <numeric>

#include "core/bytes.hpp"
#include "matmul/operand.hpp"

namespace LEVEL {

constexpr int kBlock = 32;  // So many codes share the words of their bit planes.

enum class Coding { centred, offset, zero_point, iq4, e2m1, e4m3 };
enum class ScaleType { float16, bfloat16, float32, uint8 };

// The format's tensors, in the order in which they lie in a record.
enum Field { kScales, kOffsets, kZeros, kSubscales, kSuboffsets, kValues, kFields };

struct BlockFormat {
  int bits, group;
  Coding coding;
  ScaleType scale_type;
  int subgroup;  // Zero stands for none.

  // So many inputs have one scale, and are summed in integers.
  int span() const { return subgroup ? subgroup : kBlock; }

  // Codes are unpacked to unsigned bytes. A table's levels are raised by this, and the others' lie around it.
  int centre() const { return coding == Coding::iq4 ? 128 : coding == Coding::e2m1 ? 16 : 1 << (bits - 1); }

  bool has_offsets() const { return coding == Coding::offset || coding == Coding::zero_point; }
};

// A strip is a record for each stretch of inputs, so that all its bytes come in one stream. A record holds
// the stretch's part of each tensor, as [elements][lanes]. The last one may lack the end of its values.
struct RecordLayout {
  struct Section {
    int start;         // In bytes from the start of the record.
    int element_size;  // A tensor that the format lacks has none.
    int inputs;        // So many share an element, or for the values a run of `bits` words.
  };

  std::array<Section, kFields> sections;
  int spans_in_group, record_bytes;
  ptrdiff_t strip_bytes;

  RecordLayout(const BlockFormat& format, int depth) {
    // A group that crosses into another stretch is stored again there.
    const int group = format.group >= depth ? kStretch : std::gcd(format.group, kStretch);
    const int scale_size = format.scale_type == ScaleType::float32 ? 4
                           : format.scale_type == ScaleType::uint8 ? 1
                                                                   : 2;
    const bool offset = format.coding == Coding::offset, sub = format.subgroup;
    sections = {{{0, scale_size, group},
                 {0, offset * scale_size, group},
                 {0, format.coding == Coding::zero_point, group},
                 {0, sub, format.span()},
                 {0, sub && offset, format.span()},
                 {0, 4, kBlock}}};
    for (int field = 1; field < kFields; ++field) {
      const Section& before = sections[field - 1];
      sections[field].start = before.start + kStretch / before.inputs * before.element_size * kLanes;
    }
    spans_in_group = group / format.span();
    const int block_bytes = format.bits * sizeof(Vec);
    record_bytes = sections[kValues].start + kStretch / kBlock * block_bytes;
    strip_bytes =
        round_up(ceil_div(depth, kStretch) * sections[kValues].start + depth / kBlock * block_bytes, 64);
  }
};

}  // namespace LEVEL
