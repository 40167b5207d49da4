#include "python/python_step.h"

#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "python/held.h"

namespace py = pybind11;

namespace refleet::python {

at::Tensor PythonStep::forward(const std::vector<at::Tensor>& arguments) {
  const py::gil_scoped_acquire gil;
  return capture_.attr("forward")(arguments).cast<at::Tensor>();
}

void PythonStep::backward(const at::Tensor& loss) {
  const py::gil_scoped_acquire gil;
  capture_.attr("backward")(loss);
}

detail::Returned PythonStep::finish() {
  const py::gil_scoped_acquire gil;
  auto [tensors, layout, signature] =
      capture_.attr("finish")()
          .cast<std::tuple<std::vector<at::Tensor>, py::object, std::string>>();
  return {.tensors = std::move(tensors),
          .layout = std::make_shared<Held>(std::move(layout)),
          .signature = std::move(signature)};
}

void PythonStep::abandon() {
  const py::gil_scoped_acquire gil;
  capture_.attr("abandon")();
}

bool PythonStep::has_post_accumulate_hooks(const at::Tensor& leaf) const {
  if (!StepFunction::has_post_accumulate_hooks(leaf)) {
    return false;
  }
  // Python's one C++ hook stays after the last of the user's has been removed.
  const py::gil_scoped_acquire gil;
  const py::object hooks = py::cast(leaf).attr("_post_accumulate_grad_hooks");
  return hooks.is_none() || py::len(hooks) > 0;
}

bool PythonStep::is_interruption(const std::exception& error) const {
  const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
  const py::gil_scoped_acquire gil;
  return raised != nullptr && !raised->matches(PyExc_Exception);
}

std::string PythonStep::location_of(const std::exception& error) const {
  const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
  if (raised == nullptr) {
    return {};
  }
  const py::gil_scoped_acquire gil;
  return raised->trace() ? capture_.attr("location_of")(raised->trace()).cast<std::string>() : "";
}

py::object layout_of(const detail::Returned& returned) {
  return static_cast<const Held*>(returned.layout.get())->get();
}

}  // namespace refleet::python
