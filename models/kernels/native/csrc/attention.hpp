// Paged attention, for prefill and decode alike.
//
// Positions are cut into fixed segments. Each query gets a partial result for each segment that it
// sees, and merges them in order. A partial depends on nothing but the query and the segment, so
// tokens can be grouped and segments shared out among threads without changing a bit.
#pragma once

#include "cache.hpp"

namespace LEVEL {

constexpr int kSegmentBlocks = 8;
constexpr int kSegment = kSegmentBlocks * kBlockTokens;
constexpr int kGroupQueries = 48;  // Queries that read a segment together.
constexpr int kAttentionVectors = kAccumulators / 6;
constexpr int kAttentionRows = 6;

template <class W>
class Attention {
 public:
  // `window` is how many positions a query sees, its own among them.
  Attention(const Step& step, const LayerCache<W>& cache, float scale, int window)
      : step_(step),
        cache_(cache),
        heads_(cache.heads),
        padded_(heads_.padded()),
        record_(padded_ + 2 * kLanes),
        scale_(scale * kLog2E),
        window_(window) {}

  void run(Pool& pool, const float* qkv, float* out) const {
    const std::vector<Group> groups = group_tokens();
    const int count = static_cast<int>(groups.size());
    if (pool.threads() > 1 && count * heads_.keys < 4 * pool.threads())
      return run_by_segment(pool, groups, qkv, out);

    pool.run(heads_.keys * count, [&](int task) {
      const Group& group = groups[task % count];
      const int head = task / count;
      thread_local Scratch scratch;
      float* partials = scratch.get<float>(2 * records_size(group));
      const Operand<W>* queries = load_queries(group, head, qkv);
      reduce(group, head, partials + records_size(group), out, [&](int segment) {
        attend(group, head, segment, queries, partials);
        return partials;
      });
    });
  }

 private:
  // Neighbouring tokens that read the same leading blocks: a prefill chunk, or rows with a common
  // prefix. With one key head they make `tokens * heads.group()` queries.
  struct Group {
    int first, tokens, first_segment, end_segment;
  };

  // Positions within a segment.
  struct Span {
    int begin, end;
    bool empty() const { return begin >= end; }
  };

  // A partial result is a record of `padded_` weighted values, a vector of sums of weights, and the
  // top: a weight is 2^(score - top). The top is whole, so that moving it rounds nothing, and it is
  // minus infinity where the query sees no position.
  float& top(float* record) const { return record[padded_ + kLanes]; }
  size_t records_size(const Group& group) const { return size_t(group.tokens) * heads_.group() * record_; }

  int oldest(int token) const { return std::max(0, step_.positions[token] + 1 - window_); }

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

  std::vector<Group> group_tokens() const {
    const int most = std::max(1, kGroupQueries / heads_.group());
    std::vector<Group> groups;
    for (int token = 0; token < step_.rows; ++token) {
      const int first = oldest(token) / kSegment, end = step_.positions[token] / kSegment + 1;
      if (token == 0 || groups.back().tokens == most || !same_blocks(token - 1, token, first))
        groups.push_back({token, 0, first, end});
      Group& group = groups.back();
      group = {group.first, group.tokens + 1, std::min(group.first_segment, first),
               std::max(group.end_segment, end)};
    }
    return groups;
  }

  // With too few groups to keep the threads busy, each segment is a task of its own.
  void run_by_segment(Pool& pool, const std::vector<Group>& groups, const float* qkv, float* out) const {
    struct Task {
      const Group* group;
      int head, segment;
      size_t offset;
    };
    std::vector<Task> tasks, reductions;
    size_t size = 0;
    for (int head = 0; head < heads_.keys; ++head)
      for (const Group& group : groups) {
        reductions.push_back({&group, head, group.first_segment, size});
        for (int segment = group.first_segment; segment < group.end_segment; ++segment) {
          tasks.push_back({&group, head, segment, size});
          size += records_size(group);
        }
      }
    thread_local Scratch shared;
    float* partials = shared.get<float>(size);
    pool.run(tasks.size(), [&](int index) {
      const auto [group, head, segment, offset] = tasks[index];
      attend(*group, head, segment, load_queries(*group, head, qkv), partials + offset);
    });
    pool.run_rows(reductions.size(), size / reductions.size(), [&](int index) {
      const Task& task = reductions[index];
      const size_t each = records_size(*task.group);
      thread_local Scratch scratch;
      reduce(*task.group, task.head, scratch.get<float>(each), out,
             [&](int segment) { return partials + task.offset + (segment - task.segment) * each; });
    });
  }

  // [queries][padded_], valid until this thread's next call.
  const Operand<W>* load_queries(const Group& group, int head, const float* qkv) const {
    thread_local Scratch scratch;
    const int per_token = heads_.group();
    Operand<W>* queries = scratch.get<Operand<W>>(size_t(group.tokens) * per_token * padded_);
    for (int query = 0; query < group.tokens * per_token; ++query) {
      const float* row = qkv + size_t(group.first + query / per_token) * heads_.qkv_width();
      convert(queries + query * padded_, row + (head * per_token + query % per_token) * heads_.size,
              heads_.size, scale_);
    }
    return queries;
  }

  // Merges the records that `partials_of(segment)` gives, in order, and writes the group's output.
  template <class Partials>
  void reduce(const Group& group, int head, float* totals, float* out, const Partials& partials_of) const {
    const int per_token = heads_.group(), queries = group.tokens * per_token;
    std::fill_n(totals, queries * record_, 0.0f);
    for (int query = 0; query < queries; ++query) top(totals + query * record_) = -kInfinity;
    for (int segment = group.first_segment; segment < group.end_segment; ++segment) {
      float* partials = partials_of(segment);
      for (int query = 0; query < queries; ++query)
        merge(totals + query * record_, partials + query * record_);
    }
    for (int query = 0; query < queries; ++query) {
      const size_t token = group.first + query / per_token;
      float* to = out + (token * heads_.queries + head * per_token + query % per_token) * heads_.size;
      float* total = totals + query * record_;
      const float share = 1 / sum_lanes(load(total + padded_));
      for (int d = 0; d < heads_.size; d += kLanes) store(to + d, load(total + d) * share, heads_.size - d);
    }
  }

  void merge(float* total, float* partial) const {
    if (top(partial) == -kInfinity) return;
    const float highest = std::max(top(total), top(partial));
    const Vec old = power_of_two(top(total) - highest), fresh = power_of_two(top(partial) - highest);
    for (int d = 0, end = padded_ + kLanes; d < end; d += kLanes)
      store(total + d, fma(load(total + d), old, load(partial + d) * fresh));
    top(total) = highest;
  }

  static Vec power_of_two(float whole) {
    return splat(std::bit_cast<float>((int(std::max(-127.0f, whole)) + 127) << 23));
  }

  // Writes each query's partial result for one segment. Tokens with the same blocks go together.
  void attend(const Group& group, int head, int segment, const Operand<W>* queries, float* partials) const {
    const int end = group.first + group.tokens;
    for (int first = group.first, next; first < end; first = next) {
      for (next = first + 1; next < end && same_blocks(next - 1, next, segment);) ++next;
      const int skipped = (first - group.first) * heads_.group();
      attend_run(first, next, head, segment, queries + skipped * padded_, partials + skipped * record_);
    }
  }

  void attend_run(int first, int end, int head, int segment, const Operand<W>* queries,
                  float* partials) const {
    const int per_token = heads_.group(), count = (end - first) * per_token;
    Span span{kSegment, 0};
    int last = first;
    for (int token = first; token < end; ++token) {
      const Span own = visible(token, segment);
      if (!own.empty()) span = {std::min(span.begin, own.begin), std::max(span.end, own.end)};
      if (step_.positions[token] > step_.positions[last]) last = token;
    }
    if (span.empty()) {
      for (int query = 0; query < count; ++query) top(partials + query * record_) = -kInfinity;
      return;
    }
    span.begin -= span.begin % kBlockTokens;

    // This segment's blocks, then the next one's for prefetching. A block that nobody sees is
    // replaced by one that exists; its scores are masked.
    const W* blocks[2 * kSegmentBlocks];
    const int base = segment * kSegmentBlocks;
    for (int i = 0; i < 2 * kSegmentBlocks; ++i) {
      const int index =
          std::clamp(base + i, base + span.begin / kBlockTokens, step_.positions[last] / kBlockTokens);
      blocks[i] = cache_.keys(step_.table(last)[index], head);
    }

    thread_local Scratch score_memory, weight_memory;
    float* scores = score_memory.get<float>(size_t(count) * kSegment);
    Operand<W>* weights = weight_memory.get<Operand<W>>(size_t(count) * kSegment);
    constexpr int kWidth = kAttentionVectors * kLanes;
    for (int column = span.begin - span.begin % kWidth; column < span.end; column += kWidth)
      for_row_tiles<kAttentionRows>(count, [&]<int Rows>(int row) {
        score<Rows>(queries + row * padded_, blocks, column, scores + row * kSegment);
      });
    soften(first, end, segment, scores, weights, partials);
    for (int d = 0; d < padded_;) {
      const bool wide = d + kWidth <= padded_;
      for_row_tiles<kAttentionRows>(count, [&]<int Rows>(int row) {
        const auto tile = wide ? &Attention::mix<Rows, kAttentionVectors> : &Attention::mix<Rows, 1>;
        (this->*tile)(weights + row * kSegment, blocks, span, d, partials + row * record_);
      });
      d += wide ? kWidth : kLanes;
    }
  }

  // Queries times keys, from position `first` of the segment. Prefetches the same blocks' values.
  template <int Rows>
  [[gnu::noinline, gnu::flatten]] void score(const Operand<W>* queries, const W* const* blocks, int first,
                                             float* scores) const {
    const W* keys[kAttentionVectors];
    unroll<kAttentionVectors>([&](int v) {
      const int position = first + v * kLanes;
      keys[v] = blocks[position / kBlockTokens] + position % kBlockTokens * kPack<W>;
    });
    const size_t half = cache_.half();
    const auto stored = [&](ptrdiff_t step, int v) { return keys[v] + step * kBlockTokens * kPack<W>; };
    Tile<Rows, kAttentionVectors> tile{};
    tile.template accumulate<W>(queries, padded_, ceil_div(heads_.size, kPack<W>), stored, [&](int step) {
      unroll<ceil_div(kAttentionVectors * kLanes, kBlockTokens)>(
          [&](int i) { prefetch_to_l2(stored(step, i * kBlockTokens / kLanes) + half); });
    });
    tile.each([&](Vec& sum, int row, int column) { store(scores + row * kSegment + first + column, sum); });
  }

  // Masks one query's scores outside `span`, and returns a whole number that none of the rest exceeds.
  static float bound(float* scores, Span span) {
    if (span.end - span.begin < kSegment)
      unroll<kSegment / kLanes>([&](int i) {
        const Ints position = lane_numbers() + i * kLanes;
        const Ints seen = (position >= span.begin) & (position < span.end);
        store(scores + i * kLanes, seen ? load(scores + i * kLanes) : splat(-kInfinity));
      });
    Vec even = splat(-kLargest), odd = even;
    unroll<kSegment / kLanes>([&](int i) {
      Vec& highest = i % 2 ? odd : even;
      highest = max(highest, load(scores + i * kLanes));
    });
    return std::ceil(max_lanes(max(even, odd)));
  }

  // Turns the scores of the tokens' queries into weights, and notes their tops and their sums. In two
  // passes, so that no query waits for its own maximum.
  [[gnu::noinline, gnu::flatten]] void soften(int first, int end, int segment, float* scores,
                                              Operand<W>* weights, float* records) const {
    const int per_token = heads_.group();
    for (int token = first, query = 0; token < end; ++token) {
      const Span span = visible(token, segment);
      for (int i = 0; i < per_token; ++i, ++query)
        top(records + query * record_) = span.empty() ? -kInfinity : bound(scores + query * kSegment, span);
    }
    for (int query = 0; query < (end - first) * per_token; ++query) {
      float* record = records + query * record_;
      const float highest = top(record);
      if (highest == -kInfinity) continue;
      Vec sum{};
      unroll<kSegment / kLanes>([&](int i) {
        const int at = query * kSegment + i * kLanes;
        const Vec weight = exp2<sizeof(Operand<W>) == 2>(load(scores + at) - highest);
        store(weights + at, weight);
        sum += weight;
      });
      store(record + padded_, sum);
    }
  }

  // Weights times values, from dimension `first`. Prefetches the next segment's keys.
  template <int Rows, int Vectors>
  [[gnu::noinline, gnu::flatten]] void mix(const Operand<W>* weights, const W* const* blocks, Span span,
                                           int first, float* records) const {
    const ptrdiff_t pitch = padded_ * kPack<W>;
    Tile<Rows, Vectors> tile{};
    for (int position = span.begin; position < span.end; position += kBlockTokens) {
      const W* values = blocks[position / kBlockTokens] + cache_.half() + first * kPack<W>;
      const W* ahead = blocks[position / kBlockTokens + kSegmentBlocks] + first * kPack<W>;
      tile.template accumulate<W>(
          weights + position, kSegment, ceil_div(std::min(kBlockTokens, span.end - position), kPack<W>),
          [&](int step, int v) { return values + step * pitch + v * kLanes * kPack<W>; },
          [&](int step) {
            unroll<ceil_div(Vectors * kLanes, 16)>(
                [&](int line) { prefetch_to_l2(ahead + step * pitch + line * 16 * kPack<W>); });
          });
    }
    tile.each([&](Vec& sum, int row, int column) { store(records + row * record_ + first + column, sum); });
  }

  const Step& step_;
  const LayerCache<W>& cache_;
  const Heads heads_;
  const int padded_, record_;
  const float scale_;
  const int window_;
};

}  // namespace LEVEL
