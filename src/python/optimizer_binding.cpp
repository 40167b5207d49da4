#include <memory>
#include <tuple>

#include "interop/autograd/after_backward.h"
#include "python/bindings.h"
#include "python/python_objects.h"
#include "train/gradients/plain_parallel.h"
#include "train/optimizer_core.h"

namespace refleet::python {
namespace {

using detail::NamedTensor;
using detail::OptimizerAdapter;
using detail::OptimizerCore;
using detail::ParameterGroup;

/// Forwards to a `refleet._train.optimizer_adapter.OptimizerAdapter` through a weak proxy. The
/// Python optimizer owns that object, so that the garbage collector can see every cycle through it.
class PythonAdapter final : public PythonFrontEnd<OptimizerAdapter> {
 public:
  explicit PythonAdapter(const py::object& proxy)
      : PythonFrontEnd(proxy),
        proxy_(share(proxy)),
        kind_(proxy.attr("kind").cast<Kind>()),
        name_(proxy.attr("name").cast<std::string>()) {}

  [[nodiscard]] Kind kind() const override { return kind_; }
  [[nodiscard]] std::string optimizer_name() const override { return name_; }
  [[nodiscard]] std::vector<ParameterGroup> groups() override {
    return call<std::vector<ParameterGroup>>("groups");
  }
  void step(const Closure& closure) override {
    const py::gil_scoped_acquire gil;
    call<void>("step", closure ? py::object(py::cpp_function(closure, WithoutGil())) : py::none());
  }
  void step_by(const std::function<void()>& update) override {
    const py::gil_scoped_acquire gil;
    call<void>("step_by", py::cpp_function(update, WithoutGil()));
  }
  void step_without_hooks() override { call<void>("step_without_hooks"); }
  [[nodiscard]] bool has_step_hooks() const override { return call<bool>("has_step_hooks"); }
  [[nodiscard]] std::vector<std::vector<at::Tensor>> state_of(
      const std::vector<at::Tensor>& parameters) const override {
    return call<std::vector<std::vector<at::Tensor>>>("state_of", parameters);
  }
  [[nodiscard]] std::shared_ptr<OptimizerAdapter> copy_for(
      const std::vector<std::vector<at::Tensor>>& parameters) override {
    const py::gil_scoped_acquire gil;
    return std::make_shared<PythonAdapter>(call<py::object>("copy_for", parameters));
  }
  [[nodiscard]] std::string shared_state() const override {
    return call<std::string>("shared_state");
  }
  [[nodiscard]] bool is_elementwise() const override { return call<bool>("is_elementwise"); }
  void drop_state(const at::Tensor& parameter) override { call<void>("drop_state", parameter); }
  [[nodiscard]] bool is_fully_sharded() const override { return call<bool>("is_fully_sharded"); }
  void fully_shard(int degree, std::optional<c10::ScalarType> half) override {
    call<void>("fully_shard", degree, half);
  }
  void forget_failed_backward() override { call<void>("forget_failed_backward"); }
  void wait_for_reduction() const override { call<void>("wait_for_reduction"); }
  void require_reduced() const override { call<void>("require_reduced"); }
  void reshard() override { call<void>("reshard"); }
  void require_fully_shardable(int degree, bool casts) const override {
    call<void>("require_fully_shardable", degree, casts);
  }
  [[nodiscard]] at::Tensor whole(const at::Tensor& result) const override {
    return call<at::Tensor>("whole", result);
  }
  at::Tensor take_velocity(const at::Tensor& parameter) override {
    return call<std::optional<at::Tensor>>("take_velocity", parameter).value_or(at::Tensor());
  }
  [[nodiscard]] std::vector<NamedTensor> parameters() const override {
    return call<std::vector<NamedTensor>>("parameters");
  }
  [[nodiscard]] std::vector<NamedTensor> buffers() const override {
    return call<std::vector<NamedTensor>>("buffers");
  }
  [[nodiscard]] bool has_eager_checkpoints() const override { return true; }

 private:
  SharedObject proxy_;
  Kind kind_;
  std::string name_;
};

/// A shard that has some of a weight, and its rows if it has only some.
using ShardPart = std::pair<int, std::optional<std::pair<std::int64_t, std::int64_t>>>;

std::vector<std::tuple<std::string, at::Tensor, std::vector<ShardPart>>> describe_weights(
    const OptimizerCore& core) {
  const detail::Owners& owners = core.weights().owners();
  return c10::fmap(core.weights().indices(), [&](int index) {
    const detail::Weight& weight = core.weights().all()[index];
    std::vector<ShardPart> parts;
    for (int shard = 0; shard < owners.degree(); ++shard) {
      if (owners.is_cut(index)) {
        const auto [begin, end] = owners.rows_of(weight.sizes[0], shard);
        parts.emplace_back(shard, std::pair(begin, end));
      } else if (owners.owner_of(index) == shard) {
        parts.emplace_back(shard, std::nullopt);
      }
    }
    return std::tuple(weight.name, weight.parameter, parts);
  });
}

}  // namespace

void bind_optimizer(py::module_& module) {
  py::enum_<OptimizerAdapter::Kind>(module, "OptimizerKind")
      .value("SGD", OptimizerAdapter::Kind::kSgd)
      .value("ADAM", OptimizerAdapter::Kind::kAdam)
      .value("SPARSE_ADAM", OptimizerAdapter::Kind::kSparseAdam)
      .value("LBFGS", OptimizerAdapter::Kind::kLbfgs)
      .value("OTHER", OptimizerAdapter::Kind::kOther);
  py::class_<ParameterGroup>(module, "ParameterGroup")
      .def(py::init<std::vector<at::Tensor>, double, double, double, bool, double, double, double,
                    std::string>(),
           py::arg("parameters"), py::arg("lr"), py::arg("weight_decay") = 0,
           py::arg("momentum") = 0, py::arg("nesterov") = false, py::arg("beta1") = 0,
           py::arg("beta2") = 0, py::arg("eps") = 0, py::arg("unusual_setting") = "");
  py::class_<NamedTensor>(module, "NamedTensor")
      .def(py::init([](const py::str& name, at::Tensor tensor, std::string module_class) {
        return NamedTensor{.name = printable(name),
                           .tensor = std::move(tensor),
                           .module_class = std::move(module_class)};
      }));
  module.def("run_after_backward", [](py::object callback) {
    detail::run_after_backward(
        [held = share(std::move(callback))] { call_method<void>(*held, "__call__"); });
  });
  module.def("share_values", &detail::share_values, WithoutGil());
  module.def("average_gradients", &detail::average_gradients, WithoutGil());
  py::class_<OptimizerCore, std::shared_ptr<OptimizerCore>>(module, "OptimizerCore")
      .def(py::init([](py::handle adapter, const DistributedStrategy& strategy, const Group& group,
                       std::optional<double> max_grad_norm) {
        const auto own =
            std::make_shared<PythonAdapter>(py::module_::import("weakref").attr("proxy")(adapter));
        const py::gil_scoped_release released;
        return std::make_shared<OptimizerCore>(own, strategy, group, max_grad_norm);
      }))
      .def("enter_forward",
           [](OptimizerCore& core) { return ClosableScope{.guard = core.enter_forward()}; })
      .def("enter_loading",
           [](OptimizerCore& core) { return ClosableScope{.guard = core.enter_loading()}; })
      .def("updates_whole",
           [](OptimizerCore& core) { return core.partial_updates().layout().is_whole; })
      .def(
          "backward",
          [](OptimizerCore& core, const at::Tensor& loss, double weight, py::handle run) {
            core.backward(loss, weight, [run](const at::Tensor& scaled) {
              const py::gil_scoped_acquire gil;
              run(scaled);
            });
          },
          WithoutGil())
      .def(
          "step",
          [](OptimizerCore& core, py::handle closure) {
            const OptimizerAdapter::Closure evaluate = [closure] {
              const py::gil_scoped_acquire gil;
              return closure().cast<at::Tensor>();
            };
            return core.step(closure.is_none() ? nullptr : evaluate);
          },
          WithoutGil())
      .def("step_unscaled", &OptimizerCore::step_unscaled, WithoutGil())
      .def("note_plain_backward", &OptimizerCore::note_plain_backward, WithoutGil())
      .def("hooks_plain_backward", &OptimizerCore::hooks_plain_backward)
      .def("is_in_backward", &OptimizerCore::is_in_backward)
      .def("flush", &OptimizerCore::flush, WithoutGil())
      .def("synchronize", &OptimizerCore::synchronize, WithoutGil())
      .def("note_new_group", &OptimizerCore::note_new_group, WithoutGil())
      .def("handshake_for_state", &OptimizerCore::handshake_for_state, WithoutGil())
      .def("state", [](OptimizerCore& core) { return from_tree(core.state()); })
      .def("absent_state",
           [](OptimizerCore& core) {
             const detail::StateFields fields = core.state_fields();
             py::dict makers;
             for (const auto& [name, make] : fields.absent()) {
               makers[from_tree(name)] = py::cpp_function(make);
             }
             return makers;
           })
      .def("has_own_state", &OptimizerCore::has_own_state)
      .def("sharding_degree",
           [](const OptimizerCore& core) { return core.weights().owners().degree(); })
      .def("weights", &describe_weights)
      .def("with_own_parts", [](const OptimizerCore& core,
                                py::handle action) { core.with_own_parts([&] { action(); }); })
      .def("load_state",
           [](OptimizerCore& core, const std::optional<py::dict>& saved, py::handle load_wrapped) {
             core.load_state(saved ? std::optional(to_tree(*saved).toGenericDict()) : std::nullopt,
                             [&] { load_wrapped(); });
           })
      .def("report", &OptimizerCore::report)
      .def("applied", [](const OptimizerCore& core) { return core.composition().applied; })
      .def("inactive", [](const OptimizerCore& core) { return core.composition().inactive; })
      .def("has_updated", [](const OptimizerCore& core) { return core.updater().has_updated(); })
      .def("stats", [](const OptimizerCore& core) {
        const OptimizerStats stats = core.updater().stats();
        return std::tuple(stats.updated, stats.updates, stats.skipped_steps, stats.loss_scale,
                          stats.grad_norm, stats.bytes_sent);
      });
}

}  // namespace refleet::python
