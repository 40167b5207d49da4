#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <memory>
#include <string>

namespace refleet {

/// Named streams of random numbers. Under model parallelism, dropout on a sliced activation must
/// differ between ranks while dropout on a replicated one must agree. A replay restores them all.
class RngStateTracker {
 public:
  static constexpr const char* kDefaultName = "model_parallel_rng";

  /// While one lives, the default generators draw from a named stream.
  class Scope {
   public:
    explicit Scope(std::string name);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::string name_;
  };

  /// Leaves the default generators alone. A name or a seed that is in use is an error.
  void add(const std::string& name, std::uint64_t seed);
  /// Forgets every stream.
  void reset();
  [[nodiscard]] Scope rng_state(const std::string& name = kDefaultName) { return Scope(name); }

 private:
  RngStateTracker() = default;
  friend RngStateTracker& get_rng_state_tracker();
};

/// The process's one tracker.
RngStateTracker& get_rng_state_tracker();

}  // namespace refleet
