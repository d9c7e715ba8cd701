// Inputs that are the same on every processor, and digests of what the kernels make of them.
#pragma once

#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

using Floats = std::vector<float>;

// Returns numbers up to `size`, over four octaves and with every bit in use. The standard fixes this
// generator's words, but not what its distributions make of them.
inline Floats noise(size_t count, float size = 1) {
  static std::mt19937 generator;
  Floats numbers(count);
  for (float& number : numbers) {
    const int32_t word = generator();
    number = float(word) * 0x1p-31f / (1 << generator() % 4) * size;
  }
  return numbers;
}

// Prints the case's name and an FNV-1a hash of the numbers. All NaNs count as one: x86 and Arm give them
// different signs, and no answer holds one.
inline void report(const std::string& name, const Floats& numbers) {
  uint64_t hash = 0xcbf29ce484222325;
  size_t ordinary = 0;
  for (const float number : numbers) {
    const uint32_t bits = std::isnan(number) ? ~0u : std::bit_cast<uint32_t>(number);
    for (int shift = 0; shift < 32; shift += 8) hash = (hash ^ (bits >> shift & 0xff)) * 0x100000001b3;
    ordinary += std::isnormal(number);
  }
  if (2 * ordinary <= numbers.size()) {
    std::fprintf(stderr, "%s: most results are zero or not finite, so they would hide a change\n",
                 name.c_str());
    std::exit(1);
  }
  std::printf("%016" PRIx64 "  %s\n", hash, name.c_str());
}
