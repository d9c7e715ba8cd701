// Kernels that work on one row at a time: norms and activations.
#pragma once

#include "core/math.hpp"

namespace LEVEL {

// This is RMSNorm or, with a bias, LayerNorm.
struct Norm {
  const float* weight;
  const float* bias;
  float epsilon;

  void apply(const float* x, float* out, int width) const {
    const float mean =
        bias ? sum_along(width, [&](Vec& sum, int i) { sum += load(x + i, width - i); }) / width : 0;
    const float squares = sum_along(width, [&](Vec& sum, int i) {
      const Vec centred = load(x + i, width - i, mean) - mean;
      sum = fma(centred, centred, sum);
    });
    const float scale = 1 / std::sqrt(squares / width + epsilon);
    for (int i = 0; i < width; i += kLanes) {
      const Vec y = (load(x + i, width - i) - mean) * scale * load(weight + i, width - i);
      store(out + i, bias ? y + load(bias + i, width - i) : y, width - i);
    }
  }
};

enum class Activation { none, silu, gelu_tanh };

// Returns x * sigmoid(f).
inline Vec times_sigmoid(Vec x, Vec f) { return x / (1.0f + exp(-max(f, splat(-88.0f)))); }

inline Vec activate(Activation kind, Vec x) {
  if (kind == Activation::none) return x;
  return times_sigmoid(x, kind == Activation::silu ? x : 1.5957691216f * fma(0.044715f * x, x * x, x));
}

// out = activation(x), times `gain` unless that is null.
inline void activate(Activation kind, const float* x, const float* gain, float* out, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec y = activate(kind, load(x + i, width - i));
    store(out + i, gain ? y * load(gain + i, width - i) : y, width - i);
  }
}

inline float logistic(float x) { return 1 / (1 + exp(-x)); }

// out = x * sigmoid(gates)
inline void gate(const float* x, const float* gates, float* out, int width) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, times_sigmoid(load(x + i, width - i), load(gates + i, width - i)), width - i);
}

}  // namespace LEVEL
