// Reads and sets the state of random number generators, under their locks.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/MT19937RNGEngine.h>
#include <c10/core/Device.h>

#include <string>

namespace refleet::detail {

at::Generator default_generator(c10::Device device);

/// An independent generator in the same state.
at::Generator copy_of(at::Generator generator);
void assign_state(at::Generator target, const at::Generator& source);
/// Equal for two generators exactly if they will draw alike.
std::string state_bytes(at::Generator generator);

/// Takes a CPU generator's state away for one op, and gives the advanced state back at the end.
/// Meanwhile other threads draw unrelated numbers from it; if any has, it goes on from those.
/// Holding the generator's lock instead could deadlock with a thread that has Python's.
class BorrowedGenerator {
 public:
  explicit BorrowedGenerator(at::Generator lender);
  BorrowedGenerator(const BorrowedGenerator&) = delete;
  BorrowedGenerator& operator=(const BorrowedGenerator&) = delete;
  ~BorrowedGenerator();

  [[nodiscard]] const at::Generator& generator() const { return own_; }

 private:
  at::Generator lender_;
  at::Generator own_;
  /// The state that the lender was left with.
  at::mt19937_data_pod substitute_{};
};

}  // namespace refleet::detail
