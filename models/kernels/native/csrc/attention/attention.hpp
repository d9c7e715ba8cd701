// Paged attention, for prefill and decode alike.
//
// Positions are cut into fixed segments. Each query gets a partial result for each segment that it
// sees, and merges them in order. A partial depends on nothing but the query and the segment, so
// tokens can be grouped and segments shared out among threads without changing a bit.
//
// Over a cache of Int16, both products are in fixed point. A query has a unit, and so have its weights for
// each segment, which take in the values' units before they are rounded.
#pragma once

#include "attention/cache.hpp"
#include "attention/plan.hpp"
#include "attention/prefetch.hpp"

namespace LEVEL {

constexpr int kGroupQueries = 48;  // At most so many queries read a segment together.
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = kAccumulators / kAttentionRows;
constexpr int kAttentionWidth = kAttentionVectors * kLanes;

// Rounding adds less than 6 to the length of a segment's weights, and sqrt(kSegment) is less than 11.314.
static_assert(kSegment == 128 && (kHighest + 6.0) * 11.314 * kHighestValue < 0x1p31);

template <class W>
class Attention {
 public:
  Attention(Pool& pool, const Step& step, const LayerCache<W>& cache, float scale, int window,
            bool logits_only)
      : pool_(pool),
        step_(step),
        cache_(cache),
        heads_(cache.heads),
        padded_(heads_.padded()),
        record_(padded_ + 2 * Lanes::kCount),
        scale_(scale * kLog2E),
        plan_(step, window, group_tokens(), logits_only) {}

  void run(const float* qkv, float* out) {
    const int groups = static_cast<int>(plan_.groups.size());
    if (groups == 0) return;
    if (pool_.threads() > 1 && groups * heads_.keys < 4 * pool_.threads()) return run_split(qkv, out);

    pool_.run(heads_.keys * groups, [&](int task) {
      const TokenGroup& group = plan_.groups[task % groups];
      const int head = task / groups;
      thread_local Scratch scratch;
      float* partials = scratch.get<float>(2 * records(group.tokens));
      const Queries queries = load_queries(group.first, group.tokens, head, qkv);
      reduce(group, head, partials + records(group.tokens), out, [&](int run) {
        const int skipped = (plan_.runs[run].first - group.first) * heads_.group();
        attend(run, head, {queries.values + skipped * padded_, queries.units + skipped}, partials);
        return partials;
      });
    });
  }

 private:
  struct Queries {
    const W* values;  // [queries][padded_]
    const float* units;
  };

  // What a run reads of the cache. A block that nobody sees is replaced by one that exists.
  struct Segment {
    const W* blocks[kSegmentBlocks];
    alignas(64) float key_units[kSegment], value_units[kSegment];
  };

  // A partial result is a record of `padded_` weighted values, sixteen sums of weights, and the
  // top: a weight is 2^(score - top). The top is whole, so that moving it rounds nothing.
  float& top(float* record) const { return record[padded_ + Lanes::kCount]; }
  float& weight_unit(float* record) const { return record[padded_ + Lanes::kCount + 1]; }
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

  // The queries are scaled for scores in base two. They are valid until this thread's next call.
  Queries load_queries(int first, int tokens, int head, const float* qkv) const {
    thread_local Scratch value_memory, unit_memory;
    const int group = heads_.group(), count = tokens * group;
    W* values = value_memory.get<W>(size_t(count) * padded_);
    float* units = unit_memory.get<float>(count);
    for (int i = 0; i < count; ++i) {
      const float* query =
          qkv + size_t(first + i / group) * heads_.qkv_width() + (head * group + i % group) * heads_.size;
      const float unit = kFixed<W> ? least_unit(query, heads_.size) : 1;
      convert(values + i * padded_, query, heads_.size, kFixed<W> ? 1 / unit : scale_);
      units[i] = std::isfinite(unit) ? unit * scale_ : kNaN;
    }
    return {values, units};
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
        const float share =
            1 / sum_along(Lanes::kCount, [&](Vec& sum, int i) { sum = load(totals + padded_ + i); });
        for (int d = 0; d < heads_.size; d += kLanes)
          store(to + d, load(totals + d) * share, heads_.size - d);
      }
    }
  }

  void merge(float* total, float* partial, size_t size) const {
    const int summed = padded_ + Lanes::kCount, record = record_;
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
  void attend(int index, int head, Queries queries, float* partials) {
    const Run& run = plan_.runs[index];
    const Span span = run.span;
    const int count = (run.end - run.first) * heads_.group();
    Segment segment;
    read_segment(run, head, segment);

    thread_local Scratch score_memory, weight_memory;
    float* scores = score_memory.get<float>(size_t(count) * kSegment);
    W* weights = kFixed<W> ? weight_memory.get<W>(size_t(count) * kSegment) : (W*)scores;
    Prefetcher::Cursor ahead = prefetch_next_run(index, head, count);
    for (int column = span.begin - span.begin % kAttentionWidth; column < span.end; column += kAttentionWidth)
      for_row_tiles<kAttentionRows>(count, [&]<int Rows>(int row) {
        const Queries own{queries.values + row * padded_, queries.units + row};
        score_keys<Rows>(own, segment, column, scores + row * kSegment, ahead);
      });
    softmax(run, segment, scores, weights, partials);
    for (int d = 0; d < padded_;) {
      const bool wide = d + kAttentionWidth <= padded_;
      for_row_tiles<kAttentionRows>(count, [&]<int Rows>(int row) {
        const auto tile =
            wide ? &Attention::weigh_values<Rows, kAttentionVectors> : &Attention::weigh_values<Rows, 1>;
        (this->*tile)(weights + row * kSegment, segment, span, d, partials + row * record_, ahead);
      });
      d += wide ? kAttentionWidth : kLanes;
    }
  }

  void read_segment(const Run& run, int head, Segment& segment) const {
    const int first = run.span.begin / kBlockTokens, last = (run.span.end - 1) / kBlockTokens;
    for (int i = 0; i < kSegmentBlocks; ++i) {
      segment.blocks[i] = cache_.keys(run.blocks[std::clamp(i, first, last)], head);
      if constexpr (kFixed<W>) {
        BFloat16 units[2 * kBlockTokens];
        std::memcpy(units, cache_.units(segment.blocks[i]), sizeof units);
        for (int slot = 0; slot < kBlockTokens; ++slot) {
          segment.key_units[i * kBlockTokens + slot] = float(units[slot]);
          segment.value_units[i * kBlockTokens + slot] = float(units[kBlockTokens + slot]);
        }
      }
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
      for (int i = coming.span.begin; i < coming.span.end; i += kBlockTokens) {
        const W* block = cache_.keys(coming.blocks[i / kBlockTokens], head);
        ahead.add(block, 2 * cache_.half() * sizeof(W));
        if constexpr (kFixed<W>) prefetch_to_l2(cache_.units(block));
      }
    return ahead.cursor(queries <= 3 * kAttentionRows);
  }

  // Multiplies queries by keys, from position `first` of the segment.
  template <int Rows>
  [[gnu::noinline, gnu::flatten]] void score_keys(Queries queries, const Segment& segment, int first,
                                                  float* scores, Prefetcher::Cursor& ahead) const {
    const W* keys[kAttentionVectors];
    unroll<kAttentionVectors>([&](int v) {
      const int position = first + v * kLanes;
      keys[v] = segment.blocks[position / kBlockTokens] + position % kBlockTokens * kPack<W>;
    });
    Prefetcher::Cursor cursor = ahead;
    Tile<Rows, kAttentionVectors> tile{};
    tile.template accumulate<W>(
        queries.values, padded_, ceil_div(heads_.size, kPack<W>),
        [&](ptrdiff_t step, int v) { return keys[v] + step * kBlockTokens * kPack<W>; },
        [&](int) { cursor.advance(); });
    tile.each([&](Vec& sum, int row, int column) {
      if constexpr (kFixed<W>)
        sum = to_floats(sum) * load(segment.key_units + first + column) * queries.units[row];
      store(scores + row * kSegment + first + column, sum);
    });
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

  // Turns the run's scores into weights, and notes their tops, sums and units. It takes a pass for each, so
  // that no query waits for its own.
  [[gnu::noinline, gnu::flatten]] void softmax(const Run& run, const Segment& segment, float* scores,
                                               W* weights, float* records) const {
    int queries = 0;
    for (int token = run.first; token < run.end; ++token) {
      const Span span = plan_.visible(token, run.segment);
      for (int i = 0; i < heads_.group(); ++i, ++queries)
        top(records + queries * record_) = masked_max(scores + queries * kSegment, span);
    }
    for (int query = 0; query < queries; ++query) {
      float *own = scores + query * kSegment, *record = records + query * record_;
      const float highest = top(record);
      Lanes sums{}, squares{};
      for (int first = 0; first < kSegment; first += Lanes::kCount)
        sums.each([&](Vec& sum, int lane) {
          Vec weight = exp2<kFixed<W>>(load(own + first + lane) - highest);
          sum += weight;
          if constexpr (kFixed<W>) {
            weight *= load(segment.value_units + first + lane);
            squares.vectors[lane / kLanes] = fma(weight, weight, squares.vectors[lane / kLanes]);
          }
          store(own + first + lane, weight);
        });
      store(record + padded_, sums);
      if constexpr (kFixed<W>) weight_unit(record) = std::sqrt(squares.sum()) * (1 / kHighest);
    }
    if constexpr (kFixed<W>)
      for (int query = 0; query < queries; ++query)
        convert(weights + query * kSegment, scores + query * kSegment, kSegment,
                1 / weight_unit(records + query * record_));
  }

  // Multiplies weights by values, from dimension `first`.
  template <int Rows, int Vectors>
  [[gnu::noinline, gnu::flatten]] void weigh_values(const W* weights, const Segment& segment, Span span,
                                                    int first, float* records,
                                                    Prefetcher::Cursor& ahead) const {
    const ptrdiff_t pitch = padded_ * kPack<W>;
    Prefetcher::Cursor cursor = ahead;
    Tile<Rows, Vectors> tile{};
    for (int position = span.begin; position < span.end; position += kBlockTokens) {
      const W* values = segment.blocks[position / kBlockTokens] + cache_.half() + first * kPack<W>;
      tile.template accumulate<W>(
          weights + position, kSegment, ceil_div(std::min(kBlockTokens, span.end - position), kPack<W>),
          [&](int step, int v) { return values + step * pitch + v * kLanes * kPack<W>; },
          [&](int) { cursor.advance(); });
    }
    tile.each([&](Vec& sum, int row, int column) {
      if constexpr (kFixed<W>) sum = to_floats(sum) * weight_unit(records + row * record_);
      store(records + row * record_ + first + column, sum);
    });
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
