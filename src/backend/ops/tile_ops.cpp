// Ops that tiled and fused programs need, on any device.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

namespace refleet::detail {
namespace {

/// Each part goes to the box of the result that starts at its offset.
at::Tensor assemble(at::TensorList parts, c10::IntArrayRef offsets, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  TORCH_CHECK(!parts.empty() && parts.size() == offsets.size(), "each part needs an offset");
  const at::Tensor whole = at::empty_strided(size, stride, parts.front().options());
  for (std::size_t index = 0; index < parts.size(); ++index) {
    whole.as_strided(parts[index].sizes(), stride, offsets[index]).copy_(parts[index]);
  }
  return whole;
}

/// What nll_loss divides its sum by.
at::Tensor total_weight(const at::Tensor& target, const std::optional<at::Tensor>& weight,
                        std::int64_t ignore_index, c10::ScalarType dtype) {
  // Among bytes, -100 would be 156.
  const at::Tensor classes = target.to(at::kLong);
  const at::Tensor counts = classes.ne(ignore_index);
  if (!weight || !weight->defined()) {
    return counts.sum().to(dtype);
  }
  return weight->index_select(0, classes.mul(counts)).where(counts, 0).sum(dtype);
}

/// Fails as nll_loss would, without waiting for the device.
void check_classes(const at::Tensor& target, std::int64_t count, std::int64_t ignore_index) {
  const at::Tensor classes = target.to(at::kLong);
  at::_assert_async(
      classes.clamp(0, count - 1).eq(classes).logical_or_(classes.eq(ignore_index)).all(),
      "a target of the loss is neither one of its classes nor ignore_index");
}

/// Adds the product of 16-bit matrices to a float32 sum, with no rounding between.
at::Tensor& add_product(at::Tensor& sum, const at::Tensor& left, const at::Tensor& right) {
  return at::addmm_out(sum, sum, left, right, at::kFloat);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("assemble(Tensor[] parts, int[] offsets, int[] size, int[] stride) -> Tensor",
              torch::dispatch(kAnyDevice, &assemble));
  library.def(
      "total_weight(Tensor target, Tensor? weight, int ignore_index, ScalarType dtype) -> Tensor",
      torch::dispatch(kAnyDevice, &total_weight));
  library.def("check_classes(Tensor target, int count, int ignore_index) -> ()",
              torch::dispatch(kAnyDevice, &check_classes));
  library.def("add_product_(Tensor(a!) sum, Tensor left, Tensor right) -> Tensor(a!)",
              torch::dispatch(kAnyDevice, &add_product));
}

}  // namespace refleet::detail
