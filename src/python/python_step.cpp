#include "python/python_step.h"

#include <pybind11/stl.h>

#include <tuple>
#include <utility>

namespace py = pybind11;

namespace refleet::python {
namespace {

/// Keeps a Python object for code that may drop it without the GIL.
class Held {
 public:
  explicit Held(py::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    const PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF(object_.release().ptr());
    PyGILState_Release(gil);
  }

  [[nodiscard]] const py::object& get() const { return object_; }

 private:
  py::object object_;
};

}  // namespace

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

std::shared_ptr<void> PythonStep::pack_saved_tensors(Packer packer) {
  const py::gil_scoped_acquire gil;
  const py::cpp_function pack([packer = std::move(packer)](const at::Tensor& tensor) {
    return PackedTensor{.unpack = packer(tensor)};
  });
  const py::cpp_function unpack([](const PackedTensor& packed) { return packed.unpack(); });
  const py::object autograd = py::module_::import("torch._C").attr("_autograd");
  auto pop = std::make_shared<Held>(autograd.attr("_pop_saved_tensors_default_hooks"));
  autograd.attr("_push_saved_tensors_default_hooks")(pack, unpack);
  return {nullptr, [pop = std::move(pop)](void* /*nothing*/) {
            const py::gil_scoped_acquire gil;
            pop->get()();
          }};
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

void PythonStep::warn(const std::string& message) const {
  const py::gil_scoped_acquire gil;
  capture_.attr("warn")(message);
}

bool PythonStep::is_interruption(const std::exception& error) const {
  const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
  const py::gil_scoped_acquire gil;
  return raised != nullptr && !raised->matches(PyExc_Exception);
}

std::string PythonStep::location() const {
  const py::gil_scoped_acquire gil;
  return capture_.attr("location")().cast<std::string>();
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
