// Sampling and log-probabilities. Filters are thresholds, so no row is ever sorted.
#pragma once

#include <functional>
#include <numeric>
#include <vector>

#include "core/math.hpp"
#include "core/pool.hpp"
#include "core/step.hpp"

namespace LEVEL {

// Mirrors `DRAW` in models/step/records.py.
struct Draw {
  int32_t row, token, processed, report_processed, top_logprobs, top_k;
  float temperature, top_p, min_p, uniform;
};

// Holds a row of logits and the maximum of each chunk, by which a search skips most of it.
class Logits {
 public:
  static constexpr int kChunk = 64;

  void read(const float* values, int size) {
    values_ = values;
    size_ = size;
    maxima_.resize(ceil_div(size, kChunk));
    Vec highest = splat(-kInfinity);
    Ints is_nan{};
    for (int first = 0; first < size; first += kChunk) {
      Vec peak = splat(-kInfinity);
      const auto take = [&](Vec v) { peak = max(peak, v), is_nan |= v != v; };
      if (first + kChunk <= size)
        for (int i = 0; i < kChunk; i += kLanes) take(load(values + first + i));
      else
        for (int i = first; i < size; i += kLanes) take(at(i));
      maxima_[first / kChunk] = max_lanes(peak);
      highest = max(highest, peak);
    }
    top_ = max_lanes(highest);
    valid_ = std::isfinite(top_) && max_lanes(is_nan ? splat(1) : Vec{}) == 0;
  }

  // Whether there is a distribution: no logit is NaN or +inf, and not all are -inf.
  bool valid() const { return valid_; }

  bool mostly_masked() const {
    return 4 * size_t(std::ranges::count(maxima_, -kInfinity)) > 3 * maxima_.size();
  }

  int size() const { return size_; }
  float top() const { return top_; }
  float operator[](int token) const { return values_[token]; }

  // Returns the sum of e^(logit - top).
  float total() const {
    return sum_along(size_, [&](Vec& sum, int i) { sum += exp(at(i) - top_); });
  }

  // Lists the tokens whose logit is at least `floor`, in order.
  void at_least(float floor, std::vector<int32_t>& tokens) const {
    tokens.clear();
    for (int first = 0; first < size_; first += kChunk)
      if (maxima_[first / kChunk] >= floor)
        for (int token = first; token < std::min(size_, first + kChunk); ++token)
          if (values_[token] >= floor) tokens.push_back(token);
  }

  // Lists the k best tokens and their ties, in order. Masked tokens are left out.
  void best(size_t k, std::vector<int32_t>& tokens) {
    // k chunks reach the k-th highest maximum, so at least k tokens do.
    ranked_ = maxima_;
    at_least(kth_ranked(k), tokens);
    ranked_.clear();
    for (int token : tokens) ranked_.push_back(values_[token]);
    const float floor = kth_ranked(k);
    std::erase_if(tokens, [&](int token) { return values_[token] < floor; });
  }

 private:
  Vec at(int i) const { return load(values_ + i, size_ - i, -kInfinity); }

  float kth_ranked(size_t k) {
    if (k > ranked_.size()) return -kLargest;
    std::nth_element(ranked_.begin(), ranked_.begin() + k - 1, ranked_.end(), std::greater{});
    return std::max(ranked_[k - 1], -kLargest);
  }

  const float* values_;
  int size_;
  float top_;
  bool valid_;
  std::vector<float> maxima_, ranked_;
};

// Holds the tokens that a draw may give, in order, with weights of which the highest is 1.
class Candidates {
 public:
  void select(Logits& logits, const Draw& draw) {
    scale_ = std::min(1 / draw.temperature, kLargest);
    if (draw.temperature == 0) {
      logits.at_least(logits.top(), tokens_);
      tokens_.resize(1);
    } else if (draw.top_k > 0 && draw.top_k < logits.size()) {
      logits.best(draw.top_k, tokens_);
    } else if (logits.mostly_masked()) {
      logits.at_least(-kLargest, tokens_);
    } else {
      tokens_.resize(logits.size());
      std::iota(tokens_.begin(), tokens_.end(), 0);
    }
    weights_.resize(tokens_.size());
    for (int i = 0; i < size(); ++i) weights_[i] = logits[tokens_[i]];
    for (int i = 0; i < size(); i += kLanes)
      store(&weights_[i], exp((at(i) - logits.top()) * scale_), size() - i);
    if (draw.top_p < 1) keep_nucleus(draw.top_p);
    if (draw.min_p > 0) keep(draw.min_p);
    total_ = mass(0, 0, size());
  }

  // Returns the token at which the running weight passes `uniform` of the total.
  int pick(float uniform) const {
    constexpr int kStride = 256;
    double left = double(uniform) * total_;
    int i = 0;
    for (; i + kStride < size(); i += kStride) {
      const float stretch = mass(0, i, i + kStride);
      if (left < stretch) break;
      left -= stretch;
    }
    for (; i < size(); ++i)
      if ((left -= weights_[i]) < 0) return tokens_[i];
    while (weights_[--i] == 0) continue;  // Rounding carried the draw past the end.
    return tokens_[i];
  }

  float logprob(const Logits& logits, int token) const {
    const auto found = std::lower_bound(tokens_.begin(), tokens_.end(), token);
    if (found == tokens_.end() || *found != token) return -kInfinity;
    return (logits[token] - logits.top()) * scale_ - log(total_);
  }

 private:
  int size() const { return static_cast<int>(tokens_.size()); }
  Vec at(int i) const { return load(weights_.data() + i, size() - i); }

  // Returns the sum of the weights from `begin` to `end` that are at least `floor`.
  float mass(float floor, int begin, int end) const {
    return sum_along(end - begin, [&](Vec& sum, int i) {
      const Vec weight = at(begin + i);
      sum += weight >= floor ? weight : Vec{};
    });
  }

  void keep(float floor) {
    int kept = 0;
    for (int i = 0; i < size(); ++i) {
      tokens_[kept] = tokens_[i];
      weights_[kept] = weights_[i];
      kept += weights_[i] >= floor;
    }
    tokens_.resize(kept);
    weights_.resize(kept);
  }

  // Keeps the weights down to the highest floor that leaves `share` of their sum.
  void keep_nucleus(float share) {
    const float total = mass(0, 0, size());
    // Tokens below this weigh less, all together, than what is to be cut.
    const float light = std::min(1.0f, (1 - share) * total / size());
    keep(light);
    // Positive floats are ordered like their bits.
    uint32_t low = std::bit_cast<uint32_t>(light), high = std::bit_cast<uint32_t>(1.0f);
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      if (mass(std::bit_cast<float>(middle), 0, size()) >= share * total)
        low = middle;
      else
        high = middle - 1;
    }
    keep(std::bit_cast<float>(low));
  }

  std::vector<int32_t> tokens_;
  std::vector<float> weights_;
  float scale_, total_;
};

// Makes one draw. `raw_row` is the model's own row and `processed_row` that row after processors.
inline Sample sample(const Draw& draw, const float* raw_row, const float* processed_row, int size) {
  thread_local Logits raw, processed;
  thread_local Candidates candidates;
  thread_local std::vector<int32_t> best;

  raw.read(raw_row, size);
  if (draw.processed) processed.read(processed_row, size);
  Logits& source = draw.processed ? processed : raw;
  Sample result{.token = 0, .logprob = kNaN};
  if (!raw.valid() || !source.valid()) return result;
  const float log_total = log(raw.total());

  if (draw.token < 0) candidates.select(source, draw);
  const bool as_drawn = draw.token < 0 && draw.report_processed;
  const auto logprob = [&](int token) {
    return as_drawn ? candidates.logprob(source, token) : raw[token] - raw.top() - log_total;
  };
  result.token = draw.token < 0 ? candidates.pick(draw.uniform) : draw.token;
  result.logprob = logprob(result.token);

  std::fill_n(result.top_logprobs, kMaxTopLogprobs, -kInfinity);
  if (draw.top_logprobs == 0) return result;
  Logits& reported = as_drawn ? source : raw;
  reported.best(draw.top_logprobs, best);
  const int count = std::min<int>(draw.top_logprobs, best.size());
  std::partial_sort(best.begin(), best.begin() + count, best.end(), [&](int a, int b) {
    return reported[a] != reported[b] ? reported[a] > reported[b] : a < b;
  });
  for (int i = 0; i < count; ++i) {
    result.top_tokens[i] = best[i];
    result.top_logprobs[i] = logprob(best[i]);
  }
  return result;
}

}  // namespace LEVEL
