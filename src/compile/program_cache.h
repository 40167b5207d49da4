// The programs of one compiled step, by what they depend on and by the outcomes of their guards.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compile/capture/capture.h"
#include "compile/execute/block_layout.h"
#include "compile/schedule/plan_program.h"

namespace refleet::detail {

/// What the programs with one key have in common.
struct CacheEntry {
  std::string key;
  std::int64_t steps = 0;
  /// The recent steps at which a guard showed an outcome that no program had.
  std::deque<std::int64_t> surprises;
};

struct CachedProgram {
  std::shared_ptr<CacheEntry> entry;
  Capture capture;
  std::shared_ptr<const PlannedProgram> planned;
  BlockLayout layout;
  std::optional<std::int64_t> budget_bytes;
  std::int64_t runs = 0;
  /// Its runs when a capture last confirmed it.
  std::optional<std::int64_t> confirmed_at;
  bool seen_with_gradients = false;
  std::int64_t measured_peak_bytes = 0;
  /// By input: how many references it had at the latest run.
  std::vector<std::size_t> holders;
};

/// Keeps the most recently used, in that order.
class ProgramCache {
 public:
  static constexpr std::size_t kCapacity = 32;

  /// A new one if no program has the key.
  [[nodiscard]] std::shared_ptr<CacheEntry> entry(std::string key) const;
  [[nodiscard]] std::vector<CachedProgram*> members(const CacheEntry& entry);
  /// A program whose first guards expect these outcomes.
  [[nodiscard]] CachedProgram* expecting(const CacheEntry& entry,
                                         const std::vector<std::string>& outcomes);
  [[nodiscard]] const CachedProgram* latest() const;
  [[nodiscard]] std::vector<const PlannedProgram*> plans() const;

  CachedProgram& insert(CachedProgram program);
  void touch(const CachedProgram& program);
  /// Forgets the program, but keeps its plan as a start for the one that replaces it.
  void retire(CachedProgram& program);
  void clear();

 private:
  std::list<CachedProgram> programs_;
  std::shared_ptr<const PlannedProgram> retired_plan_;
};

}  // namespace refleet::detail
