// The ops that captures and passes put into programs and that run on any device.
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/ones.h>
#include <torch/library.h>

#include <optional>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace refleet::detail {
namespace {

/// Runs a FusedKernel. The overload `out` takes a third argument, which receives the first result.
void fused(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  FusedKernel* kernel = fused_kernel_in(arguments[1]);
  const std::vector<at::Tensor> inputs = arguments[0].toTensorVector();
  TORCH_CHECK(kernel != nullptr && inputs.size() == kernel->expr().loads.size(),
              "the kernel does not suit these inputs");
  std::vector<at::Tensor> results;
  if (arguments.size() > 2) {
    results.push_back(arguments[2].toTensor());
  }
  for (const FusedExpr::Result& result :
       std::span(kernel->expr().results).subspan(results.size())) {
    results.push_back(
        make_tensor(allocate_storage(kernel->device(), result.meta.extent_bytes()), result.meta));
  }
  kernel->run(inputs, results);
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(results);
}

constexpr std::int64_t kBitsPerByte = 8;

at::Tensor bit_values(c10::Device device) {
  const auto bytes = at::dtype(at::kByte).device(device);
  return at::ones({kBitsPerByte}, bytes).bitwise_left_shift(at::arange(kBitsPerByte, bytes));
}

/// Packs each row of 8 booleans into a byte. Fusion normally replaces this kernel and the next.
at::Tensor pack_bits(const at::Tensor& mask) {
  return mask.mul(bit_values(mask.device())).sum(-1, /*keepdim=*/false, at::kByte);
}

at::Tensor unpack_bits(const at::Tensor& packed) {
  return packed.unsqueeze(-1).bitwise_and(bit_values(packed.device())).ne(0);
}

/// Joins the parts of a tiled result. Each goes to the box that starts at its offset.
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
  // As a byte, an ignore_index of -100 would equal class 156.
  const at::Tensor classes = target.to(at::kLong).flatten();
  const at::Tensor counts = classes.ne(ignore_index);
  if (!weight || !weight->defined()) {
    return counts.sum().to(dtype);
  }
  return weight->index_select(0, classes.mul(counts)).where(counts, 0).sum(dtype);
}

/// `weight.gather(0, target.masked_select(mask)).sum()`, bit for bit, with temporaries whose sizes
/// do not depend on the mask.
at::Tensor selected_weight(const at::Tensor& weight, const at::Tensor& target,
                           const at::Tensor& mask) {
  const at::Tensor selected_first =
      mask.flatten().to(at::kByte).argsort(/*stable=*/true, /*dim=*/0, /*descending=*/true);
  const at::Tensor classes = target.mul(mask).flatten().index_select(0, selected_first);
  return weight.gather(0, classes).narrow(0, 0, mask.sum().item<std::int64_t>()).sum();
}

/// Fails as nll_loss would, without waiting for the device.
void check_classes(const at::Tensor& target, std::int64_t count, std::int64_t ignore_index) {
  const at::Tensor classes = target.to(at::kLong);
  at::_assert_async(
      classes.clamp(0, count - 1).eq(classes).logical_or_(classes.eq(ignore_index)).all(),
      "a target of the loss is neither one of its classes nor ignore_index");
}

/// Counts negative indices from the end of `positions`, and fails for those out of range.
at::Tensor checked_index(const at::Tensor& positions, const at::Tensor& index) {
  return positions.index(c10::List<std::optional<at::Tensor>>{index}).contiguous();
}

/// `indices` less the first of `positions`, dimension by dimension, and whether they then all lie
/// in the tile. Those that do not are clamped into it.
std::pair<c10::List<std::optional<at::Tensor>>, at::Tensor> indices_in_tile(
    at::TensorList positions, at::TensorList indices) {
  TORCH_CHECK(!indices.empty() && indices.size() == positions.size(), "each index needs positions");
  c10::List<std::optional<at::Tensor>> clamped;
  at::Tensor is_inside;
  for (std::size_t dim = 0; dim < indices.size(); ++dim) {
    const at::Tensor shifted = indices[dim].sub(positions[dim][0]);
    const at::Tensor nearest = shifted.clamp(0, positions[dim].numel() - 1);
    clamped.push_back(nearest);
    is_inside = dim == 0 ? nearest.eq(shifted) : is_inside.logical_and(nearest.eq(shifted));
  }
  return {clamped, is_inside};
}

/// `whole[indices]` for the elements that lie in a tile of `whole`, and zeros for the others.
/// `positions` numbers the tile's elements along each dimension of the whole.
at::Tensor index_tile(const at::Tensor& tile, at::TensorList positions, at::TensorList indices) {
  const auto [inside, is_inside] = indices_in_tile(positions, indices);
  return tile.index(inside).where(is_inside, 0).contiguous();
}

/// The tile of `whole.index_put(indices, values, accumulate=True)`.
at::Tensor index_add_tile(const at::Tensor& tile, at::TensorList positions, at::TensorList indices,
                          const at::Tensor& values) {
  const auto [inside, is_inside] = indices_in_tile(positions, indices);
  return tile.index_put(inside, values.where(is_inside, 0), /*accumulate=*/true);
}

/// Adds the product of 16-bit matrices to a float32 sum, with no rounding between.
at::Tensor& add_product(at::Tensor& sum, const at::Tensor& left, const at::Tensor& right) {
  return at::addmm_out(sum, sum, left, right, at::kFloat);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  for (const char* schema :
       {"fused(Tensor[] inputs, Capsule kernel) -> Tensor[]",
        "fused.out(Tensor[] inputs, Capsule kernel, *, Tensor(a!) out) -> Tensor[]"}) {
    library.def(schema,
                torch::dispatch(kAnyDevice, torch::CppFunction::makeFromBoxedFunction<&fused>()));
  }
  library.def("pack_bits(Tensor mask) -> Tensor", torch::dispatch(kAnyDevice, &pack_bits));
  library.def("unpack_bits(Tensor packed) -> Tensor", torch::dispatch(kAnyDevice, &unpack_bits));
  library.def("assemble(Tensor[] parts, int[] offsets, int[] size, int[] stride) -> Tensor",
              torch::dispatch(kAnyDevice, &assemble));
  library.def(
      "total_weight(Tensor target, Tensor? weight, int ignore_index, ScalarType dtype) -> Tensor",
      torch::dispatch(kAnyDevice, &total_weight));
  library.def("selected_weight(Tensor weight, Tensor target, Tensor mask) -> Tensor",
              torch::dispatch(kAnyDevice, &selected_weight));
  library.def("check_classes(Tensor target, int count, int ignore_index) -> ()",
              torch::dispatch(kAnyDevice, &check_classes));
  library.def("checked_index(Tensor positions, Tensor index) -> Tensor",
              torch::dispatch(kAnyDevice, &checked_index));
  library.def("index_tile(Tensor tile, Tensor[] positions, Tensor[] indices) -> Tensor",
              torch::dispatch(kAnyDevice, &index_tile));
  library.def(
      "index_add_tile(Tensor tile, Tensor[] positions, Tensor[] indices, Tensor values) -> Tensor",
      torch::dispatch(kAnyDevice, &index_add_tile));
  library.def("add_product_(Tensor(a!) sum, Tensor left, Tensor right) -> Tensor(a!)",
              torch::dispatch(kAnyDevice, &add_product));
}

}  // namespace refleet::detail
