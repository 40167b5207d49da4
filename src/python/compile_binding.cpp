#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <refleet/detail/compiled_step.h>
#include <torch/csrc/utils/pybind.h>

#include <sstream>
#include <utility>

#include "python/bindings.h"
#include "python/os_errors.h"
#include "python/python_step.h"
#include "train/optimizer_core.h"

namespace py = pybind11;

namespace refleet::python {
namespace {

using detail::CompiledStep;
using detail::StepCall;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void save_html(const Report& report, const std::filesystem::path& path) {
  with_os_errors(path, [&] {
    const py::gil_scoped_release released;
    report.save_html(path);
  });
}

template <typename Run>
py::tuple run_with(py::handle object, const Run& run) {
  PythonStep function(object);
  const detail::Returned returned = [&] {
    const py::gil_scoped_release released;
    return run(function);
  }();
  return py::make_tuple(returned.tensors, layout_of(returned));
}

void bind_report(py::module_& module) {
  py::class_<Report>(module, "Report", "What the latest step did to fit its budget.")
      .def_readonly("budget_bytes", &Report::budget_bytes, "None with no budget, and with 'min'.")
      .def_readonly("peak_bytes", &Report::peak_bytes,
                    "The plan's predicted peak. Under the eager budget, the measured one.")
      .def_readonly("plain_peak_bytes", &Report::plain_peak_bytes, "The plain step's peak.")
      .def_readonly("capture_peak_bytes", &Report::capture_peak_bytes,
                    "What the latest capture took.")
      .def_readonly("measured_peak_bytes", &Report::measured_peak_bytes,
                    "What the latest run took, or 0 before the first.")
      .def_readonly("recomputed_ops", &Report::recomputed_ops, "How many runs of ops are repeats.")
      .def_readonly("predicted_overhead", &Report::predicted_overhead,
                    "The extra time as a share of the plain step's: 0.1 is a tenth slower.")
      .def("save_html", &save_html, py::arg("path"),
           "Writes one self-contained page. It plans other budgets, which takes some seconds.")
      .def("__repr__", [](const Report& report) {
        std::ostringstream text;
        text << report;
        return text.str();
      });
}

void bind_step(py::module_& module) {
  py::class_<StepCall>(module, "StepCall")
      .def(py::init([](std::string key, std::vector<at::Tensor> arguments,
                       std::vector<at::Tensor> state, std::vector<at::Generator> generators) {
        return StepCall{.key = std::move(key),
                        .arguments = std::move(arguments),
                        .state = std::move(state),
                        .generators = std::move(generators),
                        .sees_rebinding = true};
      }));
  py::class_<CompiledStep>(module, "CompiledStep")
      .def(py::init([](const std::string& budget, bool exact, const DistributedStrategy& strategy,
                       std::shared_ptr<detail::OptimizerCore> optimizer,
                       std::optional<std::int64_t> verify_every, bool fallback) {
        detail::OptimizerHandle handle;
        handle.core = std::move(optimizer);
        return std::make_unique<CompiledStep>(CompileOptions{.memory_budget = budget,
                                                             .exact = exact,
                                                             .strategy = strategy,
                                                             .optimizer = handle,
                                                             .verify_every = verify_every,
                                                             .fallback = fallback});
      }))
      .def("run",
           [](CompiledStep& step, const StepCall& call, py::handle capture, double weight) {
             return run_with(capture,
                             [&](PythonStep& code) { return step.run(call, code, weight); });
           })
      .def(
          "prepare",
          [](CompiledStep& step, const StepCall& call, py::handle capture) {
            PythonStep function(capture);
            step.prepare(call, function);
          },
          WithoutGil())
      .def(
          "fall_back",
          [](CompiledStep& step, const std::string& cause, py::handle call) {
            return step.fall_back(cause, PythonStep(call));
          },
          WithoutGil())
      .def("has_fallen_back", &CompiledStep::has_fallen_back, WithoutGil())
      .def("run_eagerly",
           [](CompiledStep& step, py::handle call, double weight) {
             return run_with(
                 call, [&](PythonStep& eager) { return step.run_eagerly({}, eager, weight); });
           })
      .def("reset", &CompiledStep::reset, WithoutGil())
      .def("report", &CompiledStep::report, WithoutGil())
      .def("program", &CompiledStep::program, WithoutGil());
}

}  // namespace

void bind_compile(py::module_& module) {
  bind_report(module);
  bind_step(module);
}

}  // namespace refleet::python
