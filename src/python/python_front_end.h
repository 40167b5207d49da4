#pragma once

#include <refleet/detail/front_end.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <utility>

#include "python/saved_tensors.h"

namespace refleet::python {

/// Gives a FrontEnd the methods of a `refleet._front_end.FrontEnd`. They take the GIL themselves.
template <typename Base>
class PythonFrontEnd : public Base {
 public:
  [[nodiscard]] std::shared_ptr<void> pack_saved_tensors(detail::Packer packer) override {
    return python::pack_saved_tensors(std::move(packer));
  }
  void warn(const std::string& message) const override { call<void>("warn", message); }
  [[nodiscard]] std::string location() const override { return call<std::string>("location"); }
  [[nodiscard]] std::string module() const override { return call<std::string>("module"); }

 protected:
  [[nodiscard]] virtual pybind11::handle object() const = 0;

  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const pybind11::gil_scoped_acquire gil;
    return object().attr(method)(arguments...).template cast<Result>();
  }
};

}  // namespace refleet::python
