// Paged attention, for prefill and decode alike.
//
// Positions are cut into fixed segments. Each query gets a partial result for each segment that it
// sees, and merges them in order. A partial depends on nothing but the query and the segment, so
// tokens can be grouped and segments shared out among threads without changing a bit.
#pragma once

#include "attention/cache.hpp"
#include "attention/plan.hpp"
#include "attention/prefetch.hpp"

namespace LEVEL {

constexpr int kGroupQueries = 48;  // At most so many queries read a segment together.
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = kAccumulators / kAttentionRows;
constexpr int kAttentionWidth = kAttentionVectors * kLanes;

template <class W>
class Attention {
 public:
  Attention(Pool& pool, const Step& step, const LayerCache<W>& cache, float scale, int window)
      : pool_(pool),
        step_(step),
        cache_(cache),
        heads_(cache.heads),
        padded_(heads_.padded()),
        record_(padded_ + 2 * kLanes),
        scale_(scale * kLog2E),
        plan_(step, window, group_tokens()) {}

  void run(const float* qkv, float* out) {
    const int groups = static_cast<int>(plan_.groups.size());
    if (pool_.threads() > 1 && groups * heads_.keys < 4 * pool_.threads()) return run_split(qkv, out);

    pool_.run(heads_.keys * groups, [&](int task) {
      const TokenGroup& group = plan_.groups[task % groups];
      const int head = task / groups;
      thread_local Scratch scratch;
      float* partials = scratch.get<float>(2 * records(group.tokens));
      const Operand<W>* queries = load_queries(group.first, group.tokens, head, qkv);
      reduce(group, head, partials + records(group.tokens), out, [&](int run) {
        attend(run, head, queries + (plan_.runs[run].first - group.first) * heads_.group() * padded_,
               partials);
        return partials;
      });
    });
  }

 private:
  // A partial result is a record of `padded_` weighted values, a vector of sums of weights, and the
  // top: a weight is 2^(score - top). The top is whole, so that moving it rounds nothing.
  float& top(float* record) const { return record[padded_ + kLanes]; }
  size_t records(int tokens) const { return size_t(tokens) * heads_.group() * record_; }

  // A group is small enough to leave each thread several tasks, and has whole tiles where possible.
  int group_tokens() const {
    const int tile = kAttentionRows / std::gcd(kAttentionRows, heads_.group());
    const int even = round_up(ceil_div(step_.rows * heads_.keys, 6 * pool_.threads()), tile);
    return std::max(1, std::min(even, kGroupQueries / heads_.group()));
  }

  // With too few groups to keep the threads busy, each run is a task of its own.
  void run_split(const float* qkv, float* out) {
    const int runs = static_cast<int>(plan_.runs.size()), groups = static_cast<int>(plan_.groups.size());
    std::vector<size_t> offsets{0};
    for (const Run& run : plan_.runs) offsets.push_back(offsets.back() + records(run.end - run.first));
    thread_local Scratch shared;
    float* memory = shared.get<float>(heads_.keys * offsets.back());
    const auto partials = [&](int head, int run) { return memory + head * offsets.back() + offsets[run]; };

    pool_.run(heads_.keys * runs, [&](int task) {
      const int head = task / runs, run = task % runs, first = plan_.runs[run].first;
      attend(run, head, load_queries(first, plan_.runs[run].end - first, head, qkv), partials(head, run));
    });
    pool_.run_rows(heads_.keys * groups, offsets.back() / groups, [&](int task) {
      const TokenGroup& group = plan_.groups[task % groups];
      thread_local Scratch scratch;
      reduce(group, task / groups, scratch.get<float>(records(group.tokens)), out,
             [&](int run) { return partials(task / groups, run); });
    });
  }

  // Returns [queries][padded_], scaled for scores in base two. It is valid until this thread's next call.
  const Operand<W>* load_queries(int first, int tokens, int head, const float* qkv) const {
    thread_local Scratch scratch;
    Operand<W>*queries = scratch.get<Operand<W>>(size_t(tokens) * heads_.group() * padded_), *to = queries;
    for (size_t token = first; token < size_t(first + tokens); ++token) {
      const float* from = qkv + token * heads_.qkv_width() + head * heads_.group() * heads_.size;
      for (int i = 0; i < heads_.group(); ++i, from += heads_.size, to += padded_)
        convert(to, from, heads_.size, scale_);
    }
    return queries;
  }

  // Merges the records that `partials_of(run)` gives, in order, and writes the group's output.
  template <class Partials>
  void reduce(const TokenGroup& group, int head, float* totals, float* out,
              const Partials& partials_of) const {
    std::fill_n(totals, records(group.tokens), 0.0f);
    for (size_t at = 0; at < records(group.tokens); at += record_) top(totals + at) = -kInfinity;
    for (int index = group.first_run; index < group.end_run; ++index) {
      const Run& run = plan_.runs[index];
      merge(totals + records(run.first - group.first), partials_of(index), records(run.end - run.first));
    }
    for (size_t token = group.first; token < size_t(group.first + group.tokens); ++token) {
      float* to = out + (token * heads_.queries + head * heads_.group()) * heads_.size;
      for (int i = 0; i < heads_.group(); ++i, to += heads_.size, totals += record_) {
        const float share = 1 / sum_lanes(load(totals + padded_));
        for (int d = 0; d < heads_.size; d += kLanes)
          store(to + d, load(totals + d) * share, heads_.size - d);
      }
    }
  }

  void merge(float* total, float* partial, size_t size) const {
    const int summed = padded_ + kLanes, record = record_;
    for (float* end = total + size; total < end; total += record, partial += record) {
      const float highest = std::max(total[summed], partial[summed]);
      const Vec old = power_of_two(total[summed] - highest), fresh = power_of_two(partial[summed] - highest);
      for (int d = 0; d < summed; d += kLanes)
        store(total + d, fma(load(total + d), old, load(partial + d) * fresh));
      total[summed] = highest;
    }
  }

  static Vec power_of_two(float whole) {
    return splat(std::bit_cast<float>((int(std::max(-127.0f, whole)) + 127) << 23));
  }

  // Writes the partial result of each query of one run.
  void attend(int index, int head, const Operand<W>* queries, float* partials) {
    const Run& run = plan_.runs[index];
    const Span span = run.span;
    const int count = (run.end - run.first) * heads_.group();
    // A block that nobody sees is replaced by one that exists; its scores are masked.
    const W* blocks[kSegmentBlocks];
    for (int i = 0; i < kSegmentBlocks; ++i)
      blocks[i] = cache_.keys(
          run.blocks[std::clamp(i, span.begin / kBlockTokens, (span.end - 1) / kBlockTokens)], head);

    thread_local Scratch score_memory, weight_memory;
    float* scores = score_memory.get<float>(size_t(count) * kSegment);
    Operand<W>* weights = weight_memory.get<Operand<W>>(size_t(count) * kSegment);
    Prefetcher::Cursor ahead = prefetch_next_run(index, head, count);
    for (int column = span.begin - span.begin % kAttentionWidth; column < span.end; column += kAttentionWidth)
      for_row_tiles<kAttentionRows>(count, [&]<int Rows>(int row) {
        score_keys<Rows>(queries + row * padded_, blocks, column, scores + row * kSegment, ahead);
      });
    softmax(run, scores, weights, partials);
    for (int d = 0; d < padded_;) {
      const bool wide = d + kAttentionWidth <= padded_;
      for_row_tiles<kAttentionRows>(count, [&]<int Rows>(int row) {
        const auto tile =
            wide ? &Attention::weigh_values<Rows, kAttentionVectors> : &Attention::weigh_values<Rows, 1>;
        (this->*tile)(weights + row * kSegment, blocks, span, d, partials + row * record_, ahead);
      });
      d += wide ? kAttentionWidth : kLanes;
    }
  }

  // Returns a cursor over the next run's blocks, at a pace that covers them during this run.
  Prefetcher::Cursor prefetch_next_run(int index, int head, int queries) const {
    thread_local Prefetcher ahead;
    ahead.clear();
    const size_t next = (index + 1) % plan_.runs.size();
    const Run& coming = plan_.runs[next];
    // The group before has just read what this one shares with it.
    const bool warm = coming.first > 0 && plan_.same_blocks(coming.first - 1, coming.first, coming.segment);
    if (next == 0) ++head;
    if (head < heads_.keys && !warm)
      for (int i = coming.span.begin; i < coming.span.end; i += kBlockTokens)
        ahead.add(cache_.keys(coming.blocks[i / kBlockTokens], head), 2 * cache_.half() * sizeof(W));
    return ahead.cursor(queries <= 3 * kAttentionRows);
  }

  // Multiplies queries by keys, from position `first` of the segment.
  template <int Rows>
  [[gnu::noinline, gnu::flatten]] void score_keys(const Operand<W>* queries, const W* const* blocks,
                                                  int first, float* scores, Prefetcher::Cursor& ahead) const {
    const W* keys[kAttentionVectors];
    unroll<kAttentionVectors>([&](int v) {
      const int position = first + v * kLanes;
      keys[v] = blocks[position / kBlockTokens] + position % kBlockTokens * kPack<W>;
    });
    Prefetcher::Cursor cursor = ahead;
    Tile<Rows, kAttentionVectors> tile{};
    tile.template accumulate<W>(
        queries, padded_, ceil_div(heads_.size, kPack<W>),
        [&](ptrdiff_t step, int v) { return keys[v] + step * kBlockTokens * kPack<W>; },
        [&](int) { cursor.advance(); });
    tile.each([&](Vec& sum, int row, int column) { store(scores + row * kSegment + first + column, sum); });
    ahead = cursor;
  }

  // Masks one query's scores outside `span`, and returns a whole number that none of the rest exceeds.
  static float masked_max(float* scores, Span span) {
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

  // Turns the run's scores into weights, and notes their tops and their sums. It takes two passes, so
  // that no query waits for its own maximum.
  [[gnu::noinline, gnu::flatten]] void softmax(const Run& run, float* scores, Operand<W>* weights,
                                               float* records) const {
    int queries = 0;
    for (int token = run.first; token < run.end; ++token) {
      const Span span = plan_.visible(token, run.segment);
      for (int i = 0; i < heads_.group(); ++i, ++queries)
        top(records + queries * record_) = masked_max(scores + queries * kSegment, span);
    }
    for (; queries > 0; --queries, scores += kSegment, weights += kSegment, records += record_) {
      const float highest = top(records);
      Vec sum{};
      unroll<kSegment / kLanes>([&](int i) {
        const Vec weight = exp2<sizeof(Operand<W>) == 2>(load(scores + i * kLanes) - highest);
        store(weights + i * kLanes, weight);
        sum += weight;
      });
      store(records + padded_, sum);
    }
  }

  // Multiplies weights by values, from dimension `first`.
  template <int Rows, int Vectors>
  [[gnu::noinline, gnu::flatten]] void weigh_values(const Operand<W>* weights, const W* const* blocks,
                                                    Span span, int first, float* records,
                                                    Prefetcher::Cursor& ahead) const {
    const ptrdiff_t pitch = padded_ * kPack<W>;
    Prefetcher::Cursor cursor = ahead;
    Tile<Rows, Vectors> tile{};
    for (int position = span.begin; position < span.end; position += kBlockTokens) {
      const W* values = blocks[position / kBlockTokens] + cache_.half() + first * kPack<W>;
      tile.template accumulate<W>(
          weights + position, kSegment, ceil_div(std::min(kBlockTokens, span.end - position), kPack<W>),
          [&](int step, int v) { return values + step * pitch + v * kLanes * kPack<W>; },
          [&](int) { cursor.advance(); });
    }
    tile.each([&](Vec& sum, int row, int column) { store(records + row * record_ + first + column, sum); });
    ahead = cursor;
  }

  Pool& pool_;
  const Step& step_;
  const LayerCache<W>& cache_;
  const Heads heads_;
  const int padded_, record_;
  const float scale_;
  const AttentionPlan plan_;
};

}  // namespace LEVEL
