#include "compile/program_cache.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace refleet::detail {

std::shared_ptr<CacheEntry> ProgramCache::entry(std::string key) const {
  for (const CachedProgram& program : programs_) {
    if (program.entry->key == key) {
      return program.entry;
    }
  }
  auto entry = std::make_shared<CacheEntry>();
  entry->key = std::move(key);
  return entry;
}

std::vector<CachedProgram*> ProgramCache::members(const CacheEntry& entry) {
  std::vector<CachedProgram*> found;
  for (CachedProgram& program : programs_) {
    if (program.entry.get() == &entry) {
      found.push_back(&program);
    }
  }
  return found;
}

CachedProgram* ProgramCache::expecting(const CacheEntry& entry,
                                       const std::vector<std::string>& outcomes) {
  for (CachedProgram* candidate : members(entry)) {
    auto guards = candidate->capture.program.ops |
                  std::views::filter([](const Op& op) { return op.guard.has_value(); }) |
                  std::views::take(outcomes.size());
    if (std::ranges::equal(guards, outcomes, [](const Op& op, const std::string& outcome) {
          return op.guard == outcome;
        })) {
      return candidate;
    }
  }
  return nullptr;
}

const CachedProgram* ProgramCache::latest() const {
  return programs_.empty() ? nullptr : &programs_.front();
}

std::vector<const PlannedProgram*> ProgramCache::plans() const {
  std::vector<const PlannedProgram*> found;
  if (retired_plan_) {
    found.push_back(retired_plan_.get());
  }
  for (const CachedProgram& program : programs_) {
    if (program.planned) {
      found.push_back(program.planned.get());
    }
  }
  return found;
}

CachedProgram& ProgramCache::insert(CachedProgram program) {
  programs_.push_front(std::move(program));
  if (programs_.size() > kCapacity) {
    programs_.pop_back();
  }
  return programs_.front();
}

void ProgramCache::touch(const CachedProgram& program) {
  const auto place = std::ranges::find_if(
      programs_, [&](const CachedProgram& other) { return &other == &program; });
  programs_.splice(programs_.begin(), programs_, place);
}

void ProgramCache::clear() {
  programs_.clear();
  retired_plan_.reset();
}

void ProgramCache::retire(CachedProgram& program) {
  retired_plan_ = std::move(program.planned);
  programs_.remove_if([&](const CachedProgram& other) { return &other == &program; });
}

}  // namespace refleet::detail
