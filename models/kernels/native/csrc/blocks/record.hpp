// Reads the codes and the factors of a stretch of inputs, from one record in each of some strips.
#pragma once

#include "blocks/format.hpp"

namespace LEVEL {

// weight = scale * (code - zero) + offset
struct Factors {
  Vec scale, zero, offset;
};

template <int Strips>
struct Records {
  const BlockFormat format;
  const RecordLayout& layout;
  const char* const first;
  const ptrdiff_t strip_bytes;
  const int inputs;

  // Calls visit(span, strip, factors) for each span of inputs.
  template <class Visit>
  void each_span(const Visit& visit) const {
    const bool offset = format.coding == Coding::offset, sub = format.subgroup;
    const ptrdiff_t spans = inputs / kBlock * (format.span() < kBlock ? 2 : 1);
    const ptrdiff_t shared = layout.spans_in_group;
    const char *subscales = at(kSubscales, 0), *suboffsets = at(kSuboffsets, 0);
    for (ptrdiff_t group = 0, span = 0; span < spans; ++group) {
      Factors common[Strips];
      read_group(group, common);
#pragma GCC unroll 1
      for (const ptrdiff_t end = std::min(spans, span + shared); span < end; ++span)
        unroll<Strips>([&](int strip) {
          const ptrdiff_t place = strip * strip_bytes + span * kLanes;
          Factors own = common[strip];
          if (sub) own.scale *= load_integers<Int8>(subscales + place);
          if (sub && offset) own.offset *= load_integers<Int8>(suboffsets + place);
          visit(span, strip, own);
        });
    }
  }

  // Calls visit(quad, strip, codes) for each four inputs. A lane has their codes as its bytes.
  template <class Visit>
  void each_quad(const Visit& visit) const {
    // These are `LEVELS` in models/quantization/blocks.py, raised by their centres.
    static constexpr uint8_t kIq4[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};
    static constexpr uint8_t kE2m1[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    if (format.coding == Coding::iq4 || format.coding == Coding::e2m1) {
      const auto& table = format.coding == Coding::iq4 ? kIq4 : kE2m1;
      return unpack<4>(
          [&](ptrdiff_t quad, int strip, Words codes) { visit(quad, strip, look_up(table, codes)); });
    }
    if (format.bits == 4) return unpack<4>(visit);
    if (format.bits == 5) return unpack<5>(visit);
    return format.bits == 6 ? unpack<6>(visit) : unpack<8>(visit);
  }

 private:
  template <class T>
  static Vec load_integers(const char* from) {
    return to_floats((Vec)load_narrow<T>(from));
  }

  const char* at(Field field, ptrdiff_t index) const {
    const RecordLayout::Section& section = layout.sections[field];
    return first + section.start + index * section.element_size * kLanes;
  }

  void read_group(ptrdiff_t group, Factors (&factors)[Strips]) const {
    const Vec centre = splat(format.coding == Coding::offset ? 0 : format.centre());
    unroll<Strips>([&](int strip) { factors[strip] = {Vec{}, centre, Vec{}}; });
    read_floats(at(kScales, group), factors, &Factors::scale);
    if (format.coding == Coding::offset) read_floats(at(kOffsets, group), factors, &Factors::offset);
    if (format.coding == Coding::zero_point)
      unroll<Strips>([&](int strip) {
        factors[strip].zero = load_integers<uint8_t>(at(kZeros, group) + strip * strip_bytes);
      });
  }

  void read_floats(const char* from, Factors (&factors)[Strips], Vec Factors::*field) const {
    const auto read = [&](auto load) {
      unroll<Strips>([&](int strip) { factors[strip].*field = (Vec)load(from + strip * strip_bytes); });
    };
    if (format.scale_type == ScaleType::float16) return read([](auto at) { return load_float16(at); });
    if (format.scale_type == ScaleType::bfloat16)
      return read([](auto at) { return (Words)load_narrow<uint16_t>(at) << 16; });
    if (format.scale_type == ScaleType::float32) return read([](auto at) { return load(at); });
    read([](auto at) {
      const Words exponents = (Words)load_narrow<uint8_t>(at);
      return exponents < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23;
    });
  }

  // See models/quantization/bit_planes.py.
  template <int Bits, class Visit>
  void unpack(const Visit& visit) const {
    constexpr int kLow = Bits == 8 ? 8 : 4, kHigh = Bits - kLow, kQuads = kBlock / 4;
    const char* values = at(kValues, 0);
#pragma GCC unroll 1
    for (ptrdiff_t block = 0, blocks = inputs / kBlock; block < blocks; ++block, values += Bits * sizeof(Vec))
      unroll<Strips>([&](int strip) {
        Words words[Bits];
        unroll<Bits>([&](int i) { words[i] = (Words)load(values + strip * strip_bytes + i * sizeof(Vec)); });
        unroll<kQuads>([&](int quad) {
          Words codes = Bits == 8 ? words[quad % kLow] : words[quad % kLow] >> 4 * (quad / 4) & 0x0f0f0f0f;
          if constexpr (kHigh > 0) {
            const Words high = words[kLow + quad % kHigh];
            const int shift = 4 - quad / kHigh * kHigh;
            codes |= (shift >= 0 ? high << shift : high >> -shift) & (0x10101010 * ((1 << kHigh) - 1));
          }
          visit(block * kQuads + quad, strip, codes);
        });
      });
  }
};

// Writes the weights of input k to weights[k * stride], with the bits that `Blocks.decode` gives.
[[gnu::noinline, gnu::flatten]] inline void decode(const Records<1>& record, Vec* weights, ptrdiff_t stride) {
  Words quads[kStretch / 4];
  record.each_quad([&](ptrdiff_t quad, int, Words codes) { quads[quad] = codes; });
  const ptrdiff_t count = record.format.span() / 4;
  const Coding coding = record.format.coding;
  record.each_span([&](ptrdiff_t span, int, const Factors& factors) {
    for (ptrdiff_t quad = span * count; quad < (span + 1) * count; ++quad)
      unroll<4>([&](int i) {
        const Words code = quads[quad] >> 8 * i & 0xff;
        const Vec level = coding == Coding::e4m3 ? from_e4m3(code) : to_floats((Vec)code) - factors.zero;
        const Vec weight = factors.scale * level;
        weights[(4 * quad + i) * stride] = coding == Coding::offset ? weight + factors.offset : weight;
      });
  });
}

}  // namespace LEVEL
