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

// out = activation(x), times `gain` unless that is null. Both activations are x * sigmoid(f(x)).
inline void activate(Activation kind, const float* x, const float* gain, float* out, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec v = load(x + i, width - i);
    const Vec f = kind == Activation::silu ? v : 1.5957691216f * fma(0.044715f * v, v * v, v);
    const Vec y = v / (1.0f + exp(-max(f, splat(-88.0f))));
    store(out + i, gain ? y * load(gain + i, width - i) : y, width - i);
  }
}

inline float logistic(float x) { return 1 / (1 + exp(-x)); }

// out = x * sigmoid(gates)
inline void gate(const float* x, const float* gates, float* out, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec f = load(gates + i, width - i);
    store(out + i, load(x + i, width - i) / (1.0f + exp(-max(f, splat(-88.0f)))), width - i);
  }
}

}  // namespace LEVEL
