// Fetching memory ahead of its use, so that a step's reading overlaps its arithmetic. No result
// depends on any of this.
#pragma once

#include "attention/plan.hpp"
#include "core/tile.hpp"

namespace LEVEL {

// Fetches a segment's blocks in order, a few lines at a time: one stream comes from memory about twice as
// fast as several interleaved ones.
class Prefetcher {
 public:
  static constexpr int kPiece = 256;

  // A block has whole pieces, and may have one more line.
  explicit Prefetcher(size_t block_bytes) : bytes_(block_bytes) {}

  void add(const void* block) { blocks_[count_++] = static_cast<const char*>(block); }

  // Sets a pace at which so many calls of `advance` fetch all the blocks.
  void spread_over(int calls) { pace_ = ceil_div(count_ * (bytes_ / kPiece), calls); }

  void advance() {
    for (int piece = 0; piece < pace_ && next_ < count_; ++piece) {
      const char* lines = blocks_[next_] + offset_;
      for (int i = 0; i < kPiece; i += 64) prefetch_to_l2(lines + i);
      if ((offset_ += kPiece) + kPiece > bytes_) {
        prefetch_to_l2(blocks_[next_++] + bytes_ - 1);
        offset_ = 0;
      }
    }
  }

 private:
  const char* blocks_[kSegmentBlocks];
  int bytes_, count_ = 0, next_ = 0, offset_ = 0, pace_ = 0;
};

}  // namespace LEVEL
