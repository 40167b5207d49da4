// Ops that tiled programs need, on any device.
#include <ATen/core/Tensor.h>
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
  return weight->index_select(0, classes.mul(counts)).where(counts, 0).sum();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("assemble(Tensor[] parts, int[] offsets, int[] size, int[] stride) -> Tensor",
              torch::dispatch(kAnyDevice, &assemble));
  library.def(
      "total_weight(Tensor target, Tensor? weight, int ignore_index, ScalarType dtype) -> Tensor",
      torch::dispatch(kAnyDevice, &total_weight));
}

}  // namespace refleet::detail
