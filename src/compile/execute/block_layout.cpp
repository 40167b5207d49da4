#include "compile/execute/block_layout.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "backend/cpu/arena.h"
#include "backend/cpu/host_memory.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kSmallestPlacedBytes = 32 << 10;
/// Below this a step's page faults cost less than a huge page.
constexpr std::int64_t kSmallestArenaBytes = 8 << 20;
constexpr std::size_t kMostBlocks = 20'000;
constexpr double kMostHeightOverLimit = 1.1;
/// A result that the user keeps holds on to one of the process's mappings, of which Linux allows
/// 65,530. Once this many steps have left some behind, results go to the ordinary allocator.
constexpr int kMostArenas = 64;

/// Whole cache lines, and a few more, so that blocks of a power of two do not share cache sets.
std::int64_t padded(std::int64_t bytes) {
  constexpr std::int64_t kLine = 64;
  return ((bytes + kLine - 1) / kLine * kLine) + (5 * kLine);
}

}  // namespace

class BlockLayout::Run final : public BlockPool {
 public:
  /// With no arena it only records the blocks. It reads `layout` until finish().
  Run(std::unique_ptr<Arena> arena, const BlockLayout& layout)
      : arena_(std::move(arena)),
        layout_(layout),
        places_results_(Arena::lingering() < kMostArenas) {
    for (const plan::Block& block : layout.blocks_) {
      last_time_ = std::max(last_time_, block.end);
    }
  }

  Lease lease(std::int64_t bytes) override {
    if (bytes < kSmallestPlacedBytes) {
      return {};
    }
    const std::scoped_lock lock(mutex_);
    const std::size_t index = blocks_.size();
    blocks_.push_back({.bytes = padded(bytes), .start = clock_++, .end = kUnlimitedBytes});
    const std::vector<plan::Block>& expected = layout_.blocks_;
    const bool is_placed = arena_ && index < expected.size() &&
                           expected[index].bytes == padded(bytes) &&
                           (places_results_ || expected[index].end < last_time_);
    return {.data = is_placed ? arena_->take(layout_.placement_.offsets[index], padded(bytes))
                              : nullptr,
            .number = static_cast<std::int64_t>(index)};
  }

  void release(const Lease& lease) override {
    if (lease.data != nullptr) {
      arena_->give_back(lease.data);
    }
    const std::scoped_lock lock(mutex_);
    if (lease.number >= 0 && lease.number < std::ssize(blocks_)) {
      blocks_[lease.number].end = clock_++;
    }
  }

  std::vector<plan::Block> finish() {
    if (arena_) {
      arena_->close();
    }
    const std::scoped_lock lock(mutex_);
    for (plan::Block& block : blocks_) {
      block.end = std::min(block.end, clock_);
    }
    return std::exchange(blocks_, {});
  }

 private:
  std::unique_ptr<Arena> arena_;
  const BlockLayout& layout_;
  bool places_results_;
  /// The `end` of the expected blocks that outlive the run.
  std::int64_t last_time_ = 0;
  std::mutex mutex_;
  std::vector<plan::Block> blocks_;
  std::int64_t clock_ = 0;
};

std::shared_ptr<BlockPool> BlockLayout::begin_run(std::int64_t limit_bytes) {
  if (limit_bytes < kSmallestArenaBytes) {
    return run_ = nullptr;
  }
  if (placement_.offsets.empty() && blocks_.size() <= kMostBlocks) {
    placement_ = plan::place(blocks_);
  }
  const bool is_used =
      !placement_.offsets.empty() && static_cast<double>(placement_.height) <=
                                         kMostHeightOverLimit * static_cast<double>(limit_bytes);
  // The plain step would reuse the heap's free pages, so they must not stay beside the arena.
  if (is_used) {
    trim_heap_if_grown();
  }
  return run_ = std::make_shared<Run>(is_used ? Arena::map(placement_.height) : nullptr, *this);
}

void BlockLayout::end_run(bool has_succeeded) {
  if (!run_) {
    return;
  }
  if (std::vector<plan::Block> blocks = std::exchange(run_, nullptr)->finish();
      has_succeeded && blocks != blocks_) {
    blocks_ = std::move(blocks);
    placement_ = {};
  }
}

}  // namespace refleet::detail
