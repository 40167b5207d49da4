// A Python loss function, as the core wants it.
#pragma once

#include <refleet/detail/step_function.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <string>
#include <vector>

namespace refleet::python {

/// Forwards to a `refleet._capture.Capture`. Its methods take the GIL themselves.
class PythonStep final : public detail::StepFunction {
 public:
  explicit PythonStep(pybind11::handle capture) : capture_(capture) {}

  at::Tensor forward(const std::vector<at::Tensor>& arguments) override;
  void backward(const at::Tensor& loss) override;
  detail::Returned finish() override;
  void abandon() override;

  [[nodiscard]] std::shared_ptr<void> pack_saved_tensors(Packer packer) override;
  [[nodiscard]] bool has_post_accumulate_hooks(const at::Tensor& leaf) const override;
  void warn(const std::string& message) const override;
  [[nodiscard]] bool is_interruption(const std::exception& error) const override;
  [[nodiscard]] std::string location() const override;
  [[nodiscard]] std::string module() const override;
  [[nodiscard]] std::string location_of(const std::exception& error) const override;

 private:
  pybind11::handle capture_;
};

/// The object that finish() put in a result.
pybind11::object layout_of(const detail::Returned& returned);

}  // namespace refleet::python
