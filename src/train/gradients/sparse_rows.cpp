#include "train/gradients/sparse_rows.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/zeros.h>

#include <stdexcept>
#include <string>

#include "base/format.h"

namespace refleet::detail {

SparseRows::SparseRows(const Weights& weights) : weights_(weights) {
  for (const Weight& weight : weights.all()) {
    const std::int64_t rows = weight.sizes.empty() ? 0 : weight.sizes.front();
    marks_.push_back(at::zeros({rows}, at::device(weight.device).dtype(at::kInt)));
  }
}

void SparseRows::add(int weight, const at::Tensor& gradient) {
  if (!gradient.is_sparse() || gradient.sparse_dim() != 1) {
    throw std::runtime_error(format(
        "to be merged or reduced for SparseAdam, the gradient of '{}' must be sparse by rows, as "
        "an embedding's is with sparse=True; give that parameter to another optimizer",
        weights_.all()[weight].name));
  }
  marks_[weight].index_fill_(0, gradient._indices()[0], 1);
}

void SparseRows::add_nonzero(int weight, const at::Tensor& sum) {
  if (sum.dim() > 0) {
    marks_[weight].add_(sum.ne(0).unsqueeze(-1).flatten(1).any(1));
  }
}

at::Tensor SparseRows::select(int weight, const at::Tensor& sum) const {
  const at::Tensor rows = marks_[weight].nonzero().view(-1);
  return at::_sparse_coo_tensor_unsafe(rows.unsqueeze(0), sum.index_select(0, rows), sum.sizes(),
                                       sum.options().layout(at::kSparse), /*is_coalesced=*/true);
}

void SparseRows::clear() const {
  for (const at::Tensor& marks : marks_) {
    marks.zero_();
  }
}

void SparseRows::list_state(StateFields& fields) const {
  for (std::size_t index = 0; index < marks_.size(); ++index) {
    const std::string name = "window.rows." + weights_.all()[index].name;
    if (!fields.loads() || fields.dict().contains(name)) {
      fields.contents(name, marks_[index]);
    }
  }
}

}  // namespace refleet::detail
