#include "plan/fragmentation.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "plan/validator.h"

namespace refleet::detail::plan {
namespace {

/// torch serves blocks up to this size from separate small segments, which are not counted.
constexpr Bytes kLargestSmallBlock = 1 << 20;

struct CachedBlock {
  Bytes start = 0;
  Bytes bytes = 0;
};

class BestFit {
 public:
  [[nodiscard]] Bytes reserved() const { return reserved_; }

  /// Segments lie a byte apart, so that their gaps never join.
  CachedBlock add_segment(Bytes bytes) {
    return {.start = std::exchange(reserved_, reserved_ + bytes) + segments_++, .bytes = bytes};
  }

  CachedBlock allocate(Bytes bytes) {
    if (bytes <= kLargestSmallBlock) {
      return {};
    }
    const auto gap = std::ranges::min_element(
        gaps_, {}, [&](const auto& own) { return std::pair(own.second < bytes, own.second); });
    if (gap == gaps_.end() || gap->second < bytes) {
      return add_segment(bytes);
    }
    const auto [start, size] = *gap;
    gaps_.erase(gap);
    release({.start = start + bytes, .bytes = size - bytes});
    return {.start = start, .bytes = bytes};
  }

  void release(CachedBlock block) {
    if (block.bytes == 0) {
      return;
    }
    if (const auto next = gaps_.extract(block.start + block.bytes)) {
      block.bytes += next.mapped();
    }
    const auto gap = gaps_.emplace(block.start, block.bytes).first;
    if (gap != gaps_.begin() && std::prev(gap)->first + std::prev(gap)->second == block.start) {
      std::prev(gap)->second += block.bytes;
      gaps_.erase(gap);
    }
  }

 private:
  /// Maps each gap's start to its size.
  std::map<Bytes, Bytes> gaps_;
  Bytes reserved_ = 0;
  Bytes segments_ = 0;
};

}  // namespace

Bytes reserved_bytes(const Graph& graph, const Schedule& schedule,
                     std::span<const Bytes> segments) {
  BestFit allocator;
  for (const Bytes bytes : segments) {
    allocator.release(allocator.add_segment(bytes));
  }
  const std::vector<std::vector<ValueId>> freed = validate(graph, schedule).freed;
  std::vector<CachedBlock> blocks(graph.values.size());
  for (std::size_t step = 0; step < schedule.size(); ++step) {
    const Node& node = graph.nodes[schedule[step]];
    for (const Overwrite& overwrite : node.overwrites) {
      if (const ValueId input = overwritten(overwrite, freed[step]); input >= 0) {
        blocks[overwrite.output] = std::exchange(blocks[input], {});
      }
    }
    for (const ValueId output : node.outputs) {
      if (blocks[output].bytes == 0) {
        blocks[output] = allocator.allocate(graph.values[output].bytes);
      }
    }
    allocator.release(allocator.allocate(node.temporary));
    for (const ValueId value : freed[step]) {
      allocator.release(std::exchange(blocks[value], {}));
    }
  }
  return allocator.reserved();
}

}  // namespace refleet::detail::plan
