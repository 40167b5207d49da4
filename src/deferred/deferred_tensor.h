// A deferred tensor is the result of an op that has not run yet. Its storage has a size but no
// memory, and holds the op instead, which in turn holds its operands. So a deferred op lives for as
// long as some tensor may need it.
//
// Such tensors carry a dispatch key, which shows us every op on them on any thread, in or out of a
// budget's scope. Any other access to their memory throws.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "deferred/held_operand.h"
#include "interop/dispatch/wrapper_key.h"
#include "ir/program.h"

namespace refleet::detail {

/// The large matrix product from which a deferred op descends.
struct DeferredRoot {
  std::string label;
  std::int64_t rows = 0;
  std::int64_t inner = 0;
  std::int64_t columns = 0;
  std::int64_t bytes = 0;
  /// The memory for tiles where no budget says otherwise.
  std::int64_t tile_bytes = 0;
};

struct DeferredOp;

struct DeferredValue {
  std::shared_ptr<const DeferredOp> op;
  /// Which of the op's results it is.
  int result = 0;
  /// A large value is computed only in tiles, unless some code needs it whole. The others are
  /// computed at the first opportunity.
  bool is_large = false;
};

struct DeferredOp {
  using Source = std::variant<DeferredValue, std::shared_ptr<HeldOperand>>;

  /// An operand's value is an index into `sources`. The results have no values yet.
  Op op;
  std::vector<Source> sources;
  /// By result: the size of its storage, or 0 for an undefined tensor.
  std::vector<std::int64_t> result_bytes;
  /// Whether the one result is the first operand, written in place.
  bool is_in_place = false;
  /// Whether its results are elements of a large value, or are computed from just such elements.
  bool has_selected = false;
  std::shared_ptr<const DeferredRoot> root;
  /// Orders the ops as the user's code called them.
  std::uint64_t number = 0;
  /// The length of the longest chain of deferred ops that ends here.
  int depth = 0;
};

at::Tensor make_deferred_tensor(const DeferredValue& value, c10::Device device);

/// False promises that the process has no deferred tensor.
bool any_deferred_tensors();
bool is_deferred(const c10::Storage& storage);
bool is_deferred(const at::Tensor& tensor);
/// Nothing for a storage that has its memory.
std::optional<DeferredValue> deferred_value_of(const c10::Storage& storage);
/// For an op that writes a deferred storage in place.
void set_deferred_value(const c10::Storage& storage, const DeferredValue& value);
/// Moves the memory of `computed` into the storage, which is then an ordinary one.
void fill_deferred_storage(const c10::Storage& storage, const c10::Storage& computed);

/// Gives the tensor kWrapperKey if it is deferred, and else takes that away.
void update_deferred_key(const at::Tensor& tensor);
/// Lets an op that only makes a view ask for the storage's null pointer, or forbids that again.
void allow_view_of_deferred(const c10::Storage& storage, bool allows);

}  // namespace refleet::detail
