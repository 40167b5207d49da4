// Matrix products of 16-bit operands with a float32 result, which the CPU lacks.
#include <ATen/ExpandUtils.h>

#include <array>

#include "simulated/kernels.h"
#include "simulated/launch.h"

namespace refleet::simulated {
namespace {

/// `self` may be undefined, or `out` itself.
at::Tensor& addmm_out(const at::Tensor& self, const at::Tensor& left, const at::Tensor& right,
                      at::ScalarType dtype, const at::Scalar& beta, const at::Scalar& alpha,
                      at::Tensor& out) {
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0),
              "mat1 and mat2 shapes cannot be multiplied: ", left.sizes(), " and ", right.sizes());
  const at::ScalarType operands = left.scalar_type();
  TORCH_CHECK(operands == right.scalar_type(), "mat1 and mat2 must have the same dtype");
  TORCH_CHECK(dtype == operands || (dtype == at::kFloat && at::isReducedFloatingType(operands)),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  TORCH_CHECK(dtype == out.scalar_type(), "out_dtype must be the same as the dtype of out");
  const std::array sizes{left.size(0), right.size(1)};
  TORCH_CHECK(!self.defined() || at::is_expandable_to(self.sizes(), sizes),
              "self cannot be added to the product");
  out.resize_(sizes);
  const std::array tensors{self, left, right, out};
  submit({.bytes = bytes_of(tensors), .flops = 2 * left.numel() * right.size(1)},
         are_computed(tensors),
         [beta, alpha, out = on_host(out, /*is_written=*/true), self = on_host(self),
          left = on_host(left), right = on_host(right)] {
           const at::ScalarType sum_dtype = at::promoteTypes(out.scalar_type(), at::kFloat);
           out.copy_(self.defined() ? self.to(sum_dtype).addmm(left.to(sum_dtype),
                                                               right.to(sum_dtype), beta, alpha)
                                    : left.to(sum_dtype).mm(right.to(sum_dtype)));
         });
  return out;
}

at::Tensor addmm(const at::Tensor& self, const at::Tensor& left, const at::Tensor& right,
                 at::ScalarType dtype, const at::Scalar& beta, const at::Scalar& alpha) {
  at::Tensor out = left.new_empty({0}, dtype);
  return addmm_out(self, left, right, dtype, beta, alpha, out);
}

at::Tensor& mm_out(const at::Tensor& left, const at::Tensor& right, at::ScalarType dtype,
                   at::Tensor& out) {
  return simulated::addmm_out(at::Tensor(), left, right, dtype, 0, 1, out);
}

at::Tensor mm(const at::Tensor& left, const at::Tensor& right, at::ScalarType dtype) {
  return simulated::addmm({}, left, right, dtype, 0, 1);
}

}  // namespace

void register_product_kernels(torch::Library& library) {
  library.impl("mm.dtype", &mm);
  library.impl("mm.dtype_out", &mm_out);
  library.impl("addmm.dtype", &addmm);
  library.impl("addmm.dtype_out", &addmm_out);
}

}  // namespace refleet::simulated
