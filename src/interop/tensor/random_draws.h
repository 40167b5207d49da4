// Lets a replay draw the random numbers that the first run did, although other threads draw from
// the same generators meanwhile. Saving a generator's state once is not enough for that, so each of
// ATen's random ops passes through a kernel of ours, which changes nothing outside a DrawScope.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace refleet::detail {

/// One op's use of a generator.
struct Draw {
  /// These four match a replay's op with the first run's.
  c10::OperatorHandle op;
  at::Generator generator;
  std::size_t sizes = 0;
  std::size_t phase = 0;

  at::Generator before{};
  /// On a GPU, for require_same_draw().
  std::string after{};
};

using DrawLog = std::vector<Draw>;

/// Records, replays or redirects this thread's draws while it lives. Scopes nest: a draw is
/// recorded in all that are inside the innermost one that replays.
class DrawScope {
 public:
  /// Whether a replayed draw leaves its generator in the state that the recorded one did.
  enum class Generators : std::uint8_t { kUntouched, kAdvanced };

  /// Appends to `log`, unless it is null.
  explicit DrawScope(DrawLog* log);
  /// An op that `log` lacks draws as usual. Throws std::runtime_error from an op on a GPU whose
  /// numbers another thread has changed.
  DrawScope(const DrawLog& log, Generators generators);
  /// Ops that would draw from the CPU generator `replaced` draw from `substitute`. No other scope
  /// may open inside this one.
  DrawScope(at::Generator replaced, at::Generator substitute);
  DrawScope(const DrawScope&) = delete;
  DrawScope& operator=(const DrawScope&) = delete;
  ~DrawScope();

  /// Call at points that both runs reach. It keeps a draw that only one of them makes, as in a
  /// warm-up, from being taken for a later one.
  void next_phase() { ++phase_; }

 private:
  friend struct RandomOpKernel;

  /// Advances to the next recorded draw like this one, if there is any.
  const Draw* take_like(const Draw& draw);

  DrawScope* outer_;
  DrawLog* recorded_ = nullptr;
  const DrawLog* replayed_ = nullptr;
  at::Generator replaced_;
  at::Generator substitute_;
  Generators generators_ = Generators::kUntouched;
  std::size_t phase_ = 0;
  std::size_t next_ = 0;
};

/// Gives this thread a generator to itself while it lives. Ops on other threads that would draw
/// from it draw from a stand-in, if they take a generator and are in no DrawScope. The generator
/// then goes on from the stand-in's state, if that has advanced.
class ReservedGenerator {
 public:
  explicit ReservedGenerator(at::Generator generator);
  ReservedGenerator(const ReservedGenerator&) = delete;
  ReservedGenerator& operator=(const ReservedGenerator&) = delete;
  ~ReservedGenerator();

  /// It starts in the generator's state.
  [[nodiscard]] const at::Generator& stand_in() const { return stand_in_; }

 private:
  friend struct RandomOpKernel;

  at::Generator generator_;
  at::Generator stand_in_;
  std::string first_state_;
  std::thread::id thread_ = std::this_thread::get_id();
};

/// Keeps ATen's ops on other threads from drawing on any GPU. Some of a GPU's ops cannot be given a
/// generator, so to repeat one, the real generator is rewound under this lock.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_device_draws();

/// Kernels from outside ATen draw without that lock. Throws std::runtime_error unless an op that
/// ran again has left its generator in the state that it did at first. Both are from state_bytes().
void require_same_draw(std::string_view op, c10::Device device, const std::string& first_after,
                       const std::string& second_after);

}  // namespace refleet::detail
