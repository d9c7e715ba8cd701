// Fetching memory ahead of its use, so that a step's reading overlaps its arithmetic. No result
// depends on any of this.
#pragma once

#include "attention/plan.hpp"
#include "core/tile.hpp"

namespace LEVEL {

// Fetches a segment's blocks, a few lines at a time. Intel's cores are fastest with all the blocks side by
// side. Others get one after another, which has been up to twice as fast.
class Prefetcher {
 public:
  static constexpr int kPiece = 256;

  // A block has whole pieces, and may have one more line.
  explicit Prefetcher(size_t block_bytes) : bytes_(block_bytes) {}

  void add(const void* block) { blocks_[count_++] = static_cast<const char*>(block); }

  // Sets a pace at which so many calls of `advance` fetch all the blocks.
  void spread_over(int calls) { pace_ = ceil_div(count_ * (bytes_ / kPiece), calls); }

  void advance() {
    for (int piece = 0; piece < pace_ && first_ < count_; ++piece) {
      const char* lines = blocks_[next_] + offset_;
      for (int i = 0; i < kPiece; i += 64) prefetch_to_l2(lines + i);
      if (offset_ == 0) prefetch_to_l2(lines + bytes_ - 1);
      if (++next_ < count_ && side_by_side_) continue;
      offset_ += kPiece;
      if (offset_ + kPiece > bytes_) first_ = next_, offset_ = 0;
      next_ = first_;
    }
  }

 private:
#if defined(__x86_64__)
  const bool side_by_side_ = __builtin_cpu_is("intel");
#else
  const bool side_by_side_ = false;
#endif
  const char* blocks_[kSegmentBlocks];
  int bytes_, count_ = 0, pace_ = 0;
  int first_ = 0, next_ = 0, offset_ = 0;  // The blocks before the first are done.
};

}  // namespace LEVEL
