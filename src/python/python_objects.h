// Lets the C++ library keep Python objects and call their methods from code that has released the
// GIL. Everything here takes the GIL itself.
#pragma once

#include <refleet/detail/front_end.h>

#include <memory>
#include <string>
#include <utility>

#include "interop/autograd/saved_tensors.h"
#include "python/bindings.h"

namespace refleet::python {

/// A reference to a Python object that may be released on any thread, or after Python has exited.
using SharedObject = std::shared_ptr<const py::object>;
[[nodiscard]] SharedObject share(py::object object);

template <typename Result, typename... Arguments>
Result call_method(py::handle object, const char* method, const Arguments&... arguments) {
  const py::gil_scoped_acquire gil;
  return object.attr(method)(arguments...).template cast<Result>();
}

/// As detail::pack_saved_tensors(), but through the hooks that Python's autograd engine calls. If
/// the packer returns an empty unpacker, the hook raises `refleet._errors.ReplayComplete`.
[[nodiscard]] std::shared_ptr<void> pack_saved_tensors(detail::Packer packer);

/// Implements a detail::FrontEnd by a `refleet._support.front_end.FrontEnd`, which must outlive it.
template <typename Base>
class PythonFrontEnd : public Base {
 public:
  explicit PythonFrontEnd(py::handle object) : object_(object) {}

  [[nodiscard]] std::shared_ptr<void> pack_saved_tensors(detail::Packer packer) override {
    return python::pack_saved_tensors(std::move(packer));
  }
  void warn(const std::string& message) const override { call<void>("warn", message); }
  [[nodiscard]] std::string location() const override { return call<std::string>("location"); }
  [[nodiscard]] std::string module() const override { return call<std::string>("module"); }

 protected:
  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return call_method<Result>(object_, method, arguments...);
  }

 private:
  py::handle object_;
};

}  // namespace refleet::python
