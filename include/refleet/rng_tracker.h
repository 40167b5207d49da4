// Named random streams for model parallelism.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <memory>
#include <string>

namespace refleet {

/// Named streams of random numbers. Under model parallelism, dropout on a sliced activation must
/// differ between ranks, while dropout on a replicated one must agree. recompute() restores all
/// streams for its replay.
class RngStateTracker {
 public:
  /// The stream that rng_state() uses by default.
  static constexpr const char* kDefaultName = "model_parallel_rng";

  /// While a Scope lives, torch's default generators draw from the named stream.
  class Scope {
   public:
    explicit Scope(std::string name);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::string name_;
  };

  /// Adds a stream, without changing the default generators. Throws if the name or seed is in use.
  void add(const std::string& name, std::uint64_t seed);
  /// Removes every stream.
  void reset();
  /// While the result lives, random ops draw from the stream `name`.
  [[nodiscard]] Scope rng_state(const std::string& name = kDefaultName) { return Scope(name); }

 private:
  RngStateTracker() = default;
  friend RngStateTracker& get_rng_state_tracker();
};

/// Returns the process's only tracker.
RngStateTracker& get_rng_state_tracker();

}  // namespace refleet
