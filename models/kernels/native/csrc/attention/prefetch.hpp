// Fetching memory ahead of its use, so that a step's reading overlaps its arithmetic. No result
// depends on any of this.
#pragma once

#include <vector>

#include "core/tile.hpp"

namespace LEVEL {

// Fetches scattered memory in order, a few lines at a time: one stream comes from memory
// about twice as fast as several interleaved ones.
class Prefetcher {
 public:
  static constexpr size_t kPiece = 1024;

  // An inner loop keeps the cursor in registers.
  struct Cursor {
    const char* const* pieces;
    size_t offset, end, pace;

    void advance() {
      if (offset >= end) return;
      const char* line = pieces[offset / kPiece] + offset % kPiece;
      prefetch_to_l2(line);
      if (pace > 64)
        for (int i = 1; i < 4; ++i) prefetch_to_l2(line + i * 64);
      offset += pace;
    }
  };

  void clear() { pieces_.clear(); }
  size_t bytes() const { return pieces_.size() * kPiece; }

  void add(const void* from, size_t bytes) {
    for (size_t i = 0; i < bytes; i += kPiece) pieces_.push_back(static_cast<const char*>(from) + i);
  }

  // A line a step is about what memory gives a core that computes at full speed.
  Cursor cursor(bool hurry) const { return {pieces_.data(), 0, bytes(), hurry ? 256u : 64u}; }

 private:
  std::vector<const char*> pieces_;
};

}  // namespace LEVEL
