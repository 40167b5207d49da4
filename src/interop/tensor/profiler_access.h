// With `record_shapes`, torch's profiler notes the address of each op's operands. That throws for a
// storage under forbid_data_access(), which floods stderr and corrupts the profile.
#pragma once

#include <ATen/record_function.h>

#include <vector>

namespace refleet::detail {

/// While it lives, a profiler that is already running on this thread may ask for those addresses.
class ProfilerAccess {
 public:
  ProfilerAccess();
  ProfilerAccess(const ProfilerAccess&) = delete;
  ProfilerAccess& operator=(const ProfilerAccess&) = delete;
  ~ProfilerAccess();

 private:
  std::vector<at::CallbackHandle> callbacks_;
};

}  // namespace refleet::detail
