#include "compile/execute/block_layout.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "backend/cpu/host_memory.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kSmallestPlacedBytes = 32 << 10;
/// Below this a step's page faults cost less than a huge page.
constexpr std::int64_t kSmallestArenaBytes = 8 << 20;
constexpr std::size_t kMostBlocks = 20'000;
constexpr std::size_t kMostCases = 4;
constexpr double kMostHeightOverLimit = 1.1;

/// Whole cache lines, and a few more, so that blocks of a power of two do not share cache sets.
std::int64_t padded(std::int64_t bytes) {
  constexpr std::int64_t kLine = 64;
  return ((bytes + kLine - 1) / kLine * kLine) + (5 * kLine);
}

std::vector<plan::Range> ranges_taken(const std::shared_ptr<Arena>& arena) {
  std::vector<plan::Range> ranges;
  if (arena) {
    for (const auto& [offset, bytes] : arena->taken()) {
      ranges.push_back({.offset = offset, .bytes = bytes});
    }
  }
  return ranges;
}

}  // namespace

class BlockLayout::Run final : public BlockPool {
 public:
  /// With no arena it only records the blocks.
  Run(std::shared_ptr<Arena> arena, Case expected)
      : arena_(std::move(arena)), expected_(std::move(expected)) {}

  Lease lease(std::int64_t bytes) override {
    if (bytes < kSmallestPlacedBytes) {
      return {};
    }
    const std::scoped_lock lock(mutex_);
    const std::size_t index = blocks_.size();
    blocks_.push_back({.bytes = padded(bytes), .start = clock_++, .end = kUnlimitedBytes});
    const bool is_expected = arena_ && index < expected_.blocks.size() &&
                             expected_.blocks[index].bytes == blocks_.back().bytes;
    return {.data = is_expected ? arena_->take(expected_.placement.offsets[index], padded(bytes))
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
    const std::scoped_lock lock(mutex_);
    for (plan::Block& block : blocks_) {
      block.end = std::min(block.end, clock_);
    }
    expected_ = {};
    return std::exchange(blocks_, {});
  }

 private:
  std::shared_ptr<Arena> arena_;
  Case expected_;
  std::mutex mutex_;
  std::vector<plan::Block> blocks_;
  std::int64_t clock_ = 0;
};

BlockLayout::~BlockLayout() {
  if (arena_) {
    arena_->shrink();
  }
}

BlockLayout::Case& BlockLayout::case_for(std::vector<plan::Range> taken) {
  if (const auto known = std::ranges::find(cases_, taken, &Case::taken); known != cases_.end()) {
    std::rotate(cases_.begin(), known, known + 1);
  } else {
    cases_.insert(cases_.begin(),
                  {.taken = std::move(taken),
                   .blocks = cases_.empty() ? std::vector<plan::Block>() : cases_[0].blocks});
    cases_.resize(std::min(cases_.size(), kMostCases));
  }
  Case& found = cases_.front();
  if (found.placement.offsets.empty() && found.blocks.size() <= kMostBlocks) {
    found.placement = plan::place(found.blocks, found.taken);
  }
  return found;
}

std::shared_ptr<BlockPool> BlockLayout::begin_run(std::int64_t limit_bytes) {
  if (limit_bytes < kSmallestArenaBytes) {
    return run_ = nullptr;
  }
  arena_ = Arena::shared(limit_bytes);
  const Case& expected = case_for(ranges_taken(arena_));
  for (const plan::Range& range : expected.taken) {
    limit_bytes += range.bytes;
  }
  const bool is_used = arena_ && !expected.placement.offsets.empty() &&
                       static_cast<double>(expected.placement.height) <=
                           kMostHeightOverLimit * static_cast<double>(limit_bytes);
  // The heap and the arena must not both hold a step's worth of free pages.
  if (!is_used) {
    Arena::shrink_shared();
  } else if (arena_->would_grow(expected.placement.height)) {
    trim_heap();
  }
  return run_ = std::make_shared<Run>(is_used ? arena_ : nullptr, expected);
}

void BlockLayout::end_run() {
  if (!run_) {
    return;
  }
  if (std::vector<plan::Block> blocks = std::exchange(run_, nullptr)->finish();
      blocks != cases_.front().blocks) {
    cases_.front().blocks = std::move(blocks);
    cases_.front().placement = {};
  }
}

}  // namespace refleet::detail
