// Products with a block-quantised matrix.
//
// A stretch of a panel is unpacked into the L1 cache, where every tile of rows multiplies it. So a format
// needs only its unpacking, and one row takes the same path as many.
#pragma once

#include <span>

#include "blocks/matrix.hpp"
#include "blocks/operand.hpp"

namespace LEVEL {

// Fetches the records that will be unpacked after the next ones. It takes small turns all through the work
// on a stretch, so that memory is busy while the tiles compute.
class RecordPrefetcher {
 public:
  RecordPrefetcher(const BlockMatrix& matrix, int panel, int stretch, int turns)
      : strip_bytes_(matrix.layout.strip_bytes), pace_(ceil_div(matrix.layout.record_bytes, turns)) {
    const int later = stretch + 2, past = later - matrix.stretches();
    next_ = due_ =
        past < 0 ? matrix.at(panel * kTileVectors, later) : matrix.at((panel + 1) * kTileVectors, past);
  }

  void take_turn() {
    for (due_ += pace_; next_ < due_; next_ += 64) {
      asm("" : "+r"(next_));  // A loop that GCC cannot count stays small.
      unroll<kTileVectors>([&](int v) { prefetch_to_l2(next_ + v * strip_bytes_); });
    }
  }

 private:
  const char *next_, *due_;
  ptrdiff_t strip_bytes_, pace_;
};

// A stretch of a panel as integers. A span's sum is exact. Times its unit, and then times its scale, it is
// added to the column's total, and after it the span's offset times the sum of its inputs. The stretch's
// outliers come last.
template <class X, int Span>
struct UnpackedCodes {
  using Inputs = RoundedInputs<X, Span>;
  static constexpr int kRows = kTileRows / 2;  // The registers hold a span's sums and the totals.
  static constexpr int kTurnInputs = Span;
  static constexpr int kStepInputs = sizeof(float) / sizeof(X), kSteps = Span / kStepInputs;

  PanelSums codes[kStretch / kStepInputs];
  PanelSums scales[kStretch / Span], offsets[kStretch / Span];
  int spans;
  float centre;
  bool has_offsets;

  [[gnu::noinline, gnu::flatten]] void unpack(const BlockMatrix& matrix, int panel, int stretch,
                                              RecordPrefetcher& prefetcher) {
    const auto records = matrix.records<kTileVectors>(panel * kTileVectors, stretch);
    const bool shifted = has_offsets = matrix.format.has_offsets();
    const float middle = centre = matrix.format.centre();
    RecordPrefetcher ahead = prefetcher;
    spans = records.inputs / Span;
    records.each_span([&](ptrdiff_t span, int v, const Factors& factors) {
      scales[span][v] = factors.scale;
      if (shifted) offsets[span][v] = fma(factors.scale, middle - factors.zero, factors.offset);
    });
    records.each_quad([&](ptrdiff_t quad, int v, Words bytes) {
      if (v == 0 && quad % (Span / 4) == 0) ahead.take_turn();
      if constexpr (std::is_same_v<X, Int8>)
        codes[quad][v] = (Vec)bytes;
      else
        unroll<2>([&](int odd) { codes[2 * quad + odd][v] = (Vec)(bytes >> 8 * odd & 0x00ff00ff); });
    });
    prefetcher = ahead;
  }

  template <int Rows>
  [[gnu::noinline, gnu::flatten]] void multiply(const Inputs* x, PanelSums* totals,
                                                RecordPrefetcher& prefetcher) const {
    RecordPrefetcher ahead = prefetcher;
    Tile<Rows, kTileVectors> running, tile;
    running.each([&](Vec& total, int row, int column) { total = totals[row][column / kLanes]; });
    const auto add_products = [&](const PanelSums& stored, const auto& factor) {
      PanelSums columns;
      unroll<kTileVectors>([&](int v) { columns[v] = in_register(stored[v]); });
      running.each([&](Vec& total, int row, int column) {
        total = in_register(fma(factor(row, column / kLanes), columns[column / kLanes], total));
      });
    };
    for (ptrdiff_t span = 0, count = spans; span < count; ++span) {
      ahead.take_turn();
      tile.each([&](Vec& sum, int row, int) { sum = x[row].terms[span].start(); });
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) {
        PanelSums columns;
        unroll<kTileVectors>([&](int v) { columns[v] = in_register(codes[span * kSteps + step][v]); });
        unroll<Rows>([&](int row) {
          multiply_add(x[row].values + span * Span + step * kStepInputs, columns, tile.sums[row]);
        });
      }
      // Each of these passes ends before the next begins, so that no instruction waits for its neighbour.
      tile.each([&](Vec& sum, int row, int) { sum = in_register(x[row].terms[span].times_unit(sum)); });
      add_products(scales[span], [&](int row, int v) { return tile.sums[row][v]; });
      if (has_offsets)
        add_products(offsets[span], [&](int row, int) { return splat(x[row].terms[span].total); });
    }
    running.each([&](Vec& total, int row, int column) { totals[row][column / kLanes] = total; });
    prefetcher = ahead;
    for (int row = 0; row < Rows; ++row)
      for (const Outlier& outlier : std::span(x[row].outliers, x[row].outlier_count))
        add(outlier, totals[row]);
  }

  void add(const Outlier outlier, PanelSums& totals) const {
    const size_t k = outlier.index, span = k / Span;
    const bool bytes = std::is_same_v<X, Int8>;
    const PanelSums& words = codes[bytes ? k / 4 : k / 4 * 2 + k % 2];
    const int shift = 8 * (bytes ? k % 4 : k & 2);
    unroll<kTileVectors>([&](int v) {
      const Vec level = to_floats((Vec)((Words)words[v] >> shift & 0xff)) - centre;
      const Vec weight = fma(level, scales[span][v], has_offsets ? offsets[span][v] : Vec{});
      totals[v] = fma(splat(outlier.value), weight, totals[v]);
    });
  }
};

// A stretch of a panel in float32, which rounds neither side.
struct UnpackedFloats {
  using Inputs = FloatInputs;
  static constexpr int kRows = kTileRows, kTurnInputs = kBlock;

  PanelSums weights[kStretch];
  int inputs;

  void unpack(const BlockMatrix& matrix, int panel, int stretch, RecordPrefetcher& ahead) {
    inputs = matrix.inputs(stretch);
    for (int v = 0; v < kTileVectors; ++v) {
      for (int turn = v; turn < inputs / kTurnInputs; turn += kTileVectors) ahead.take_turn();
      decode(matrix.records<1>(panel * kTileVectors + v, stretch), &weights[0][v], kTileVectors);
    }
  }

  template <int Rows>
  [[gnu::noinline, gnu::flatten]] void multiply(const Inputs* x, PanelSums* totals,
                                                RecordPrefetcher& ahead) const {
    Tile<Rows, kTileVectors> tile;
    tile.each([&](Vec& sum, int row, int column) { sum = totals[row][column / kLanes]; });
    for (int first = 0; first < inputs; first += kBlock) {
      ahead.take_turn();
      tile.template accumulate<float>(x->values + first, kStretch, kBlock, [&](int k, int v) {
        return reinterpret_cast<const float*>(&weights[first + k][v]);
      });
    }
    tile.each([&](Vec& sum, int row, int column) { totals[row][column / kLanes] = sum; });
  }
};

template <class Unpacked>
void multiply_blocks(Pool& pool, const BlockMatrix& matrix, const float* x, Destination out, int rows) {
  using Inputs = typename Unpacked::Inputs;
  constexpr int kLeastBand = 48;  // Fewer rows would wait for the weights.
  const int stretches = matrix.stretches();
  thread_local Scratch input_memory;
  Inputs* inputs = input_memory.get<Inputs>(size_t(stretches) * rows);  // [stretches][rows]

  pool.run_rows(rows, matrix.depth, [&](size_t row) {
    const float* own = x + row * matrix.depth;
    for (int stretch = 0; stretch < stretches; ++stretch) {
      const int first = stretch * kStretch, count = matrix.inputs(stretch);
      float gathered[kStretch];
      for (int k = 0; k < count && matrix.order; ++k) gathered[k] = own[matrix.order[first + k]];
      inputs[stretch * size_t(rows) + row].read(matrix.order ? gathered : own + first, count,
                                                matrix.format.centre());
    }
  });

  const int band_limit = std::max<int>(kLeastBand, kBandBytes / (stretches * sizeof(Inputs)));
  matrix.run_bands(pool, rows, band_limit, [&](int panel, int first, int count) {
    thread_local Scratch unpacked_memory, total_memory;
    Unpacked& unpacked = *unpacked_memory.get<Unpacked>(1);
    PanelSums* totals = total_memory.get<PanelSums>(count);
    std::memset(totals, 0, count * sizeof *totals);
    const PanelOutput output(matrix, nullptr, panel, out);
    const int passes = 1 + ceil_div(count, Unpacked::kRows);  // One unpacks, and each tile makes another.
    for (int stretch = 0; stretch < stretches; ++stretch) {
      RecordPrefetcher ahead(matrix, panel, stretch, passes * matrix.inputs(stretch) / Unpacked::kTurnInputs);
      const bool last = stretch == stretches - 1;
      unpacked.unpack(matrix, panel, stretch, ahead);
      for_row_tiles<Unpacked::kRows>(count, [&]<int Rows>(int row) {
        if (last) output.prefetch(first + row, Rows);
        unpacked.template multiply<Rows>(inputs + stretch * size_t(rows) + first + row, totals + row, ahead);
        if (last) output.write(totals + row, first + row, Rows);
      });
    }
  });
}

template <int Span>
void multiply_codes(Pool& pool, const BlockMatrix& matrix, const float* x, Destination out, int rows) {
  // Half a span of centred codes, times inputs of up to 127, has to fit an int16.
  const bool fits = kByteSums == ByteSums::int32 || matrix.format.centre() * Span <= 512;
  if constexpr (kByteSums != ByteSums::none)
    if (fits) return multiply_blocks<UnpackedCodes<Int8, Span>>(pool, matrix, x, out, rows);
  if constexpr (kByteSums != ByteSums::int32)
    multiply_blocks<UnpackedCodes<Int16, Span>>(pool, matrix, x, out, rows);
}

// out[rows][matrix.width()] = x[rows][depth] times the matrix, plus its bias, through its activation.
inline void linear(Pool& pool, const BlockMatrix& matrix, const float* x, Destination out, int rows) {
  if (rows == 0) return;
  if (!matrix.fixed_point || matrix.format.coding == Coding::e4m3)
    return multiply_blocks<UnpackedFloats>(pool, matrix, x, out, rows);
  (matrix.format.span() == kBlock ? multiply_codes<kBlock> : multiply_codes<kBlock / 2>)(pool, matrix, x, out,
                                                                                         rows);
}

}  // namespace LEVEL
