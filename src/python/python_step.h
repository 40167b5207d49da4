// A Python loss function, as the core wants it.
#pragma once

#include <refleet/detail/step_function.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <string>
#include <vector>

#include "python/python_front_end.h"

namespace refleet::python {

/// Forwards to a `refleet._capture.Capture`, or to an EagerCall. Its methods take the GIL.
class PythonStep final : public PythonFrontEnd<detail::StepFunction> {
 public:
  explicit PythonStep(pybind11::handle capture) : capture_(capture) {}

  at::Tensor forward(const std::vector<at::Tensor>& arguments) override;
  void backward(const at::Tensor& loss) override;
  detail::Returned finish() override;
  void abandon() override;

  [[nodiscard]] bool has_post_accumulate_hooks(const at::Tensor& leaf) const override;
  [[nodiscard]] bool is_interruption(const std::exception& error) const override;
  [[nodiscard]] std::string location_of(const std::exception& error) const override;

 private:
  [[nodiscard]] pybind11::handle object() const override { return capture_; }

  pybind11::handle capture_;
};

/// The object that finish() put in a result.
pybind11::object layout_of(const detail::Returned& returned);

}  // namespace refleet::python
