#include "compile/capture/placeholders.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {
namespace {

constexpr std::size_t kSmallestDroppedBytes = 4096;

}  // namespace

/// One saved tensor.
class Placeholders::Pack {
 public:
  Pack(const std::weak_ptr<Placeholders>& owner, const at::Tensor& tensor)
      : owner_(owner), version_(tensor), buffer_(droppable(owner.lock().get(), tensor)) {
    if (buffer_ == nullptr) {
      kept_ = tensor.tensor_data();
    } else {
      meta_ = TensorMeta::of(tensor);
      ++buffer_->packs;
    }
  }
  Pack(const Pack&) = delete;
  Pack& operator=(const Pack&) = delete;

  ~Pack() {
    if (buffer_ != nullptr && !owner_.expired() && --buffer_->packs == 0) {
      buffer_->unpacked = {};
    }
  }

  [[nodiscard]] at::Tensor unpack() const {
    const std::shared_ptr<Placeholders> owner = owner_.lock();
    if (!version_.is_current() && owner) {
      owner->found_real_fault_ = true;
    }
    version_.check();
    if (buffer_ == nullptr) {
      return kept_;
    }
    TORCH_CHECK(owner, "this graph was built while refleet captured a step, and cannot run again");
    const PausedDispatchMode paused;
    using Filling = Buffers::Filling;
    const ShapeInference& shape_inference = owner->shape_inference_;
    const bool is_hollow = shape_inference.has_sketched() &&
                           shape_inference.is_wide(owner->program_.values[buffer_->current]);
    const Filling usual = owner->dry_run_.is_on_track() ? Filling::kAnything : Filling::kZeros;
    buffer_->unpacked =
        owner->buffers_.storage_or_stand_in(*buffer_, is_hollow ? Filling::kHollow : usual);
    owner->handed_out_ = owner->handed_out_ || buffer_->storages.size() > 1;
    return make_tensor(buffer_->unpacked, meta_);
  }

 private:
  /// Integers stay real, since kernels index with them.
  static Buffer* droppable(Placeholders* owner, const at::Tensor& tensor) {
    if (owner == nullptr || unusual_kind(tensor) != nullptr ||
        !(tensor.is_floating_point() || tensor.is_complex()) ||
        tensor.storage().nbytes() < kSmallestDroppedBytes) {
      return nullptr;
    }
    Buffer* buffer = owner->buffers_.find(tensor);
    const bool drop = buffer != nullptr && buffer->kind == Buffer::Kind::kMade && !buffer->blank &&
                      !owner->keep_real_.contains(buffer->id);
    return drop ? buffer : nullptr;
  }

  std::weak_ptr<Placeholders> owner_;
  SavedVersion version_;
  Buffer* buffer_;
  at::Tensor kept_;
  TensorMeta meta_;
};

Placeholders::Placeholders(const Program& program, Buffers& buffers, const std::set<int>& keep_real,
                           const DryRun& dry_run, const ShapeInference& shape_inference)
    : program_(program),
      buffers_(buffers),
      keep_real_(keep_real),
      dry_run_(dry_run),
      shape_inference_(shape_inference) {}

Packer Placeholders::packer() const {
  return [owner = std::weak_ptr(self_)](const at::Tensor& tensor) -> Unpacker {
    return [pack = std::make_shared<Pack>(owner, tensor)] { return pack->unpack(); };
  };
}

void Placeholders::note_op(std::vector<int> stand_in_buffers) {
  tainted_.push_back(!stand_in_buffers.empty() || program_.ops.back().is_inferred ||
                     std::ranges::any_of(program_.ops.back().operands, [&](const Operand& operand) {
                       return is_tainted(operand.ref.value);
                     }));
  read_by_.push_back(std::move(stand_in_buffers));
}

bool Placeholders::is_tainted(ValueId value) const {
  return value != kNone && program_.values[value].producer != kNone &&
         tainted_[program_.values[value].producer];
}

std::set<int> Placeholders::behind_guards() const {
  std::set<int> buffers;
  std::vector<bool> feeds_guard(tainted_.size());
  for (std::size_t index = tainted_.size(); index-- > 0;) {
    const Op& op = program_.ops[index];
    if (!tainted_[index] || !(op.guard || feeds_guard[index])) {
      continue;
    }
    buffers.insert(read_by_[index].begin(), read_by_[index].end());
    for (const Operand& operand : op.operands) {
      if (is_tainted(operand.ref.value)) {
        feeds_guard[program_.values[operand.ref.value].producer] = true;
      }
    }
  }
  return buffers;
}

}  // namespace refleet::detail
