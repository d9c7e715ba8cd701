// The plan divides a step's attention into tasks. It changes the speed, and never a bit of the result.
#pragma once

#include <numeric>
#include <vector>

#include "core/step.hpp"
#include "core/vec.hpp"

namespace LEVEL {

constexpr int kSegmentBlocks = 8;
constexpr int kSegment = kSegmentBlocks * kBlockTokens;

// A span is a range of positions within a segment.
struct Span {
  int begin, end;
  bool empty() const { return begin >= end; }
};

// A run is neighbouring tokens that read one segment from the same blocks.
struct Run {
  int first, end, segment;
  Span span;              // It covers all that any of them sees, from the start of a block.
  const int32_t* blocks;  // These are the segment's entries in the block table.
};

// These neighbouring tokens have the same leading blocks: a prefill chunk, or rows with a common prefix.
struct TokenGroup {
  int first, tokens, first_segment, end_segment;
  int first_run = 0, end_run = 0;  // Its runs are in the order of their segments.
};

class AttentionPlan {
 public:
  std::vector<TokenGroup> groups;
  std::vector<Run> runs;

  // `window` is how many positions a query sees, its own among them. With `logits_only`, the plan leaves
  // out all tokens but the logit tokens.
  AttentionPlan(const Step& step, int window, int group_tokens, bool logits_only)
      : step_(step), window_(window) {
    for (int i = 0; i < (logits_only ? step.logit_rows : step.rows); ++i) {
      const int token = logits_only ? step.logit_tokens[i] : i;
      const int first = oldest(token) / kSegment, end = step.positions[token] / kSegment + 1;
      const bool follows = i > 0 && token == groups.back().first + groups.back().tokens;
      if (!follows || groups.back().tokens == group_tokens || !same_blocks(token - 1, token, first))
        groups.push_back({token, 0, first, end});
      TokenGroup& group = groups.back();
      group = {group.first, group.tokens + 1, std::min(group.first_segment, first),
               std::max(group.end_segment, end)};
    }
    for (TokenGroup& group : groups) {
      group.first_run = runs.size();
      for (int segment = group.first_segment; segment < group.end_segment; ++segment)
        add_runs(group, segment);
      group.end_run = runs.size();
    }
  }

  Span visible(int token, int segment) const {
    const int base = segment * kSegment;
    return {std::max(0, oldest(token) - base), std::min(kSegment, step_.positions[token] + 1 - base)};
  }

  bool same_blocks(int a, int b, int segment) const {
    if (step_.tables[a] == step_.tables[b]) return true;
    if (std::min(step_.positions[a], step_.positions[b]) + 1 < (segment + 1) * kSegment) return false;
    const int32_t* blocks = step_.table(a) + segment * kSegmentBlocks;
    return std::equal(blocks, blocks + kSegmentBlocks, step_.table(b) + segment * kSegmentBlocks);
  }

 private:
  int oldest(int token) const { return std::max(0, step_.positions[token] + 1 - window_); }

  void add_runs(const TokenGroup& group, int segment) {
    const size_t before = runs.size();
    for (int token = group.first; token < group.first + group.tokens; ++token) {
      Span span = visible(token, segment);
      if (span.empty()) continue;
      span.begin -= span.begin % kBlockTokens;
      if (runs.size() == before || runs.back().end < token || !same_blocks(token - 1, token, segment))
        runs.push_back({token, token, segment, span, step_.table(token) + segment * kSegmentBlocks});
      Run& run = runs.back();
      run.end = token + 1;
      run.span = {std::min(run.span.begin, span.begin), std::max(run.span.end, span.end)};
    }
  }

  const Step& step_;
  const int window_;
};

}  // namespace LEVEL
