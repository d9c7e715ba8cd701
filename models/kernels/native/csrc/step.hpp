// What a recorded kernel learns only when it runs. Mirrors `Batch` in models/batch.py.
#pragma once

#include <cstdint>

namespace LEVEL {

constexpr int kBlockTokens = 16;
constexpr int kMaxTopLogprobs = 20;
constexpr int kSupplied = 1 << 30;

// Mirrors `SAMPLE` in models/sampling.py.
struct Sample {
  int32_t token;
  float logprob;
  int32_t top_tokens[kMaxTopLogprobs];
  float top_logprobs[kMaxTopLogprobs];
};

struct Step {
  int rows;  // Tokens at first; logit rows once they have been picked.
  int logit_rows = 0;
  int copy_count = 0;
  const int32_t* token_ids = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* tables = nullptr;
  const int32_t* blocks = nullptr;
  const int32_t* logit_tokens = nullptr;
  const int32_t* copies = nullptr;
  const float* vectors = nullptr;
  const Sample* previous = nullptr;

  int token_id(int token) const {
    return token_ids[token] >= 0 ? token_ids[token] : previous[~token_ids[token]].token;
  }

  const int32_t* table(int token) const { return blocks + tables[token]; }
};

}  // namespace LEVEL
