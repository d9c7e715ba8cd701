// Reads one record: the codes and factors of a stretch of inputs, for a vector of columns.
#pragma once

#include "blocks/format.hpp"

namespace LEVEL {

// weight = scale * (code - zero) + offset
struct Factors {
  Vec scale, zero, offset;
};

class Record {
 public:
  Record(const BlockFormat& format, const RecordLayout& layout, const char* bytes, int inputs)
      : format_(format), layout_(layout), bytes_(bytes), inputs_(inputs) {}

  // Calls visit(index, factors) for each span of inputs.
  template <class Visit>
  void each_span(const Visit& visit) const {
    const int spans = inputs_ / format_.span(), shared = layout_.sections[kScales].inputs / format_.span();
    const bool offset = format_.coding == Coding::offset, sub = format_.subgroup;
    const char *subscales = at(kSubscales, 0), *suboffsets = at(kSuboffsets, 0);
    const auto times = [](Vec factor, const char* from) {
      return factor * to_floats((Vec)load_narrow<Int8>(from));
    };
    for (int group = 0, span = 0; span < spans; ++group) {
      const Factors common{scale(at(kScales, group)), zero(group),
                           offset ? scale(at(kOffsets, group)) : Vec{}};
      for (const int end = std::min(spans, span + shared); span < end; ++span) {
        Factors own = common;
        if (sub) own.scale = times(own.scale, subscales + span * kLanes);
        if (sub && offset) own.offset = times(own.offset, suboffsets + span * kLanes);
        visit(span, own);
      }
    }
  }

  // Calls visit(index, codes) for each four inputs. A lane has their codes as its bytes.
  template <class Visit>
  void each_quad(const Visit& visit) const {
    static constexpr uint8_t kIq4[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};
    static constexpr uint8_t kE2m1[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    if (format_.coding == Coding::iq4 || format_.coding == Coding::e2m1) {
      const auto& table = format_.coding == Coding::iq4 ? kIq4 : kE2m1;
      return unpack<4>([&](int quad, Words codes) { visit(quad, look_up(table, codes)); });
    }
    if (format_.bits == 4) return unpack<4>(visit);
    if (format_.bits == 5) return unpack<5>(visit);
    return format_.bits == 6 ? unpack<6>(visit) : unpack<8>(visit);
  }

  // Writes the weights of input k to weights[k * stride], with the bits that `Blocks.decode` gives.
  [[gnu::noinline]] void decode(Vec* weights, ptrdiff_t stride) const {
    Words quads[kStretch / 4];
    each_quad([&](int quad, Words codes) { quads[quad] = codes; });
    const int span = format_.span();
    const Coding coding = format_.coding;
    each_span([&](int index, const Factors& factors) {
      for (int quad = index * span / 4; quad < (index + 1) * span / 4; ++quad)
        unroll<4>([&](int i) {
          const Words code = quads[quad] >> 8 * i & 0xff;
          const Vec level = coding == Coding::e4m3 ? from_e4m3(code) : to_floats((Vec)code) - factors.zero;
          const Vec weight = factors.scale * level;
          weights[(4 * quad + i) * stride] = coding == Coding::offset ? weight + factors.offset : weight;
        });
    });
  }

 private:
  const char* at(Field field, int index) const {
    const RecordLayout::Section& section = layout_.sections[field];
    return bytes_ + section.start + index * section.element_size * kLanes;
  }

  Vec scale(const char* from) const {
    if (format_.scale_type == ScaleType::float16) return load_float16(from);
    if (format_.scale_type == ScaleType::bfloat16) return (Vec)((Words)load_narrow<uint16_t>(from) << 16);
    if (format_.scale_type == ScaleType::float32) return load(from);
    const Words exponents = (Words)load_narrow<uint8_t>(from);
    return (Vec)(exponents < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23);
  }

  Vec zero(int group) const {
    if (format_.coding == Coding::zero_point) return to_floats((Vec)load_narrow<uint8_t>(at(kZeros, group)));
    return splat(format_.coding == Coding::offset ? 0 : format_.centre());
  }

  // See models/quantization/bit_planes.py.
  template <int Bits, class Visit>
  void unpack(const Visit& visit) const {
    constexpr int kLow = Bits == 8 ? 8 : 4, kHigh = Bits - kLow;
    const char* from = at(kValues, 0);
    for (int first = 0, quads = inputs_ / 4; first < quads; first += kBlock / 4, from += Bits * sizeof(Vec)) {
      Words words[Bits];
      unroll<Bits>([&](int i) { words[i] = (Words)load(from + i * sizeof(Vec)); });
      unroll<kBlock / 4>([&](int quad) {
        Words codes = Bits == 8 ? words[quad % kLow] : words[quad % kLow] >> 4 * (quad / 4) & 0x0f0f0f0f;
        if constexpr (kHigh > 0) {
          const Words high = words[kLow + quad % kHigh];
          const int shift = 4 - quad / kHigh * kHigh;
          codes |= (shift >= 0 ? high << shift : high >> -shift) & (0x10101010 * ((1 << kHigh) - 1));
        }
        visit(first + quad, codes);
      });
    }
  }

  const BlockFormat format_;
  const RecordLayout& layout_;
  const char* const bytes_;
  const int inputs_;
};

}  // namespace LEVEL
