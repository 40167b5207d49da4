// Which rows of each weight an accumulation cycle's sparse gradients have named. The sums are
// dense, and cannot tell: SparseAdam also moves a row that is named with a gradient of zero.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"
#include "train/state/state_fields.h"

namespace refleet::detail {

class SparseRows {
 public:
  explicit SparseRows(const Weights& weights);

  /// Throws std::runtime_error unless the gradient is sparse in its first axis only.
  void add(int weight, const at::Tensor& gradient);
  /// For a loaded sum. States from earlier releases have no rows, so this is all that is known.
  void add_nonzero(int weight, const at::Tensor& sum);
  /// Gives every rank the rows of all ranks.
  void unite(Reducer& reducer) const { reducer.sum(marks_); }
  /// The weight's rows of `sum`, as a sparse tensor.
  [[nodiscard]] at::Tensor select(int weight, const at::Tensor& sum) const;
  void clear() const;
  void list_state(StateFields& fields) const;

 private:
  const Weights& weights_;
  /// By weight: an int32 for each row, which is positive if the row has been named.
  std::vector<at::Tensor> marks_;
};

}  // namespace refleet::detail
