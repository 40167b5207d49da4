// Hides the Python objects that backward keeps in a thread's state. Another thread that was given a
// copy of that state would need the GIL to free it, and dies if Python is exiting by then.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>

namespace refleet::detail {

class NoPythonObjects {
 public:
  NoPythonObjects() { Objects::set_state({}); }
  NoPythonObjects(const NoPythonObjects&) = delete;
  NoPythonObjects& operator=(const NoPythonObjects&) = delete;
  ~NoPythonObjects() { Objects::set_state(hidden_); }

 private:
  using Objects = at::impl::ThreadLocalPythonObjects;

  Objects hidden_ = Objects::get_state();
};

}  // namespace refleet::detail
