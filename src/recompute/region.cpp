#include "recompute/region.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <refleet/recompute.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "interop/dispatch/op_mode.h"
#include "recompute/rewound_buffers.h"

namespace refleet::detail {
namespace {

namespace autograd = torch::autograd;

thread_local int replay_depth = 0;

/// Saves through autograd, so that an enclosing region's hooks discard the input in turn. It gets a
/// version counter of its own, since the ReadWriteSet knows better which writes matter.
Unpacker save_with_autograd(const at::Tensor& input) {
  auto saved =
      std::make_shared<autograd::SavedVariable>(input.variable_data(), /*is_output=*/false);
  return [saved = std::move(saved)] { return saved->unpack(); };
}

}  // namespace

/// What autograd stores in place of a saved tensor. It holds the tensor from a replay to its use.
struct Region::Placeholder {
  std::shared_ptr<Region> region;
  SavedVersion version;
  at::Tensor tensor;
};

Region::Signature::Signature(const at::Tensor& tensor)
    : dtype(tensor.scalar_type()), device(tensor.device()) {
  if (!tensor.is_nested()) {
    sizes = c10::DimVector(tensor.sizes());
  }
}

std::string Region::Signature::text() const {
  return format("{} on {}", TensorMeta{.dtype = dtype, .sizes = sizes}.type_name(), device.str());
}

Region::Region(std::shared_ptr<RegionFunction> function, const std::vector<at::Tensor>& inputs,
               bool preserve_rng_state)
    : function_(std::move(function)),
      context_(preserve_rng_state),
      preserves_rng_state_(preserve_rng_state),
      accesses_(inputs, &context_) {}

std::vector<at::Tensor> Region::run(const std::vector<at::Tensor>& inputs,
                                    const InputKeeper& keeper) {
  keep_inputs(inputs, keeper);
  is_running_ = true;
  const auto stop = c10::make_scope_exit([&] { is_running_ = false; });
  auto failed = c10::make_scope_exit([&] { accesses_.finish(); });
  DrawScope draws(preserves_rng_state_ ? &draws_ : nullptr);
  const std::shared_ptr<void> hooks =
      function_->pack_saved_tensors([&](const at::Tensor& tensor) -> Unpacker {
        accesses_.note_saved(tensor);
        draws.next_phase();
        keep_overwritten_inputs(inputs);
        auto placeholder = std::make_shared<Placeholder>(shared_from_this(), SavedVersion(tensor));
        signatures_.emplace_back(tensor);
        placeholders_.push_back(placeholder);
        return [placeholder = std::move(placeholder)] {
          return placeholder->region->unpack(*placeholder);
        };
      });
  const OpCallback callback(&accesses_, /*isolated=*/false);
  std::vector<at::Tensor> outputs = function_->run();
  keep_overwritten_inputs(inputs);
  failed.release();
  accesses_.finish();
  accesses_.start_watching();
  return outputs;
}

void Region::keep_inputs(const std::vector<at::Tensor>& inputs, const InputKeeper& keeper) {
  for (const at::Tensor& tensor : inputs) {
    const auto same =
        std::ranges::find_if(inputs, [&](const auto& t) { return t.is_same(tensor); });
    Input input{.first = static_cast<std::size_t>(same - inputs.begin())};
    if (is_trainable_leaf(tensor) || tensor.is_inference()) {
      input.load = [tensor] { return tensor; };
    } else if (input.first == inputs_.size()) {
      input.load = keeper ? keeper(inputs_.size(), tensor) : nullptr;
      input.load = input.load ? std::move(input.load) : save_with_autograd(tensor);
      input.edge =
          tensor.requires_grad() ? autograd::impl::gradient_edge(tensor) : autograd::Edge();
    }
    input.meta = unusual_kind(tensor) == nullptr ? TensorMeta::of(tensor) : TensorMeta();
    inputs_.push_back(std::move(input));
  }
}

/// If the region writes an input, a replay starts from a copy of what the input held before.
void Region::keep_overwritten_inputs(const std::vector<at::Tensor>& inputs) {
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (c10::Storage original = accesses_.original_of(inputs[index])) {
      writes_an_input_ = true;
      inputs_[index].original = std::move(original);
      inputs_[index].load = nullptr;
    }
  }
}

std::vector<at::Tensor> Region::load_inputs() const {
  std::vector<at::Tensor> tensors;
  // Inputs that shared a storage share its copy.
  std::vector<c10::Storage> copies(inputs_.size());
  for (const Input& input : inputs_) {
    if (input.first < tensors.size()) {
      tensors.push_back(tensors[input.first]);
      continue;
    }
    at::Tensor tensor;
    if (input.original) {
      const KernelScope kernels;
      const auto sharer = std::ranges::find_if(inputs_, [&](const Input& other) {
        return same_storage(other.original, input.original);
      });
      c10::Storage& copy = copies[sharer - inputs_.begin()];
      copy = copy ? copy : clone_storage(input.original);
      tensor = make_tensor(copy, input.meta);
    } else {
      tensor = input.load();
    }
    tensors.push_back(input.edge.is_valid() ? autograd::make_variable(tensor, input.edge) : tensor);
  }
  return tensors;
}

std::runtime_error Region::mismatch(const std::string& difference) const {
  return std::runtime_error(format(
      "the replay of the recomputed region '{}' differs from its first run: {}. A region must do "
      "the same both times. Pass state that changes as an argument, and skip side effects such as "
      "appending to a cache when is_recomputing().",
      name(), difference));
}

std::runtime_error Region::modified(const std::string& type) const {
  return std::runtime_error(format(
      "a tensor ({}) that the recomputed region '{}' reads has been modified by an inplace "
      "operation since forward, so the region cannot be replayed. Change it after backward, or "
      "pass the region a clone.",
      type, name()));
}

void Region::require_replayable() const {
  if (const auto type = accesses_.overwritten()) {
    throw modified(*type);
  }
  if (const auto& sizes = accesses_.resized()) {
    throw std::runtime_error(format(
        "the recomputed region '{}' has resized a buffer (it had {}), so it cannot be replayed. "
        "Observers do that on their first call; run the model once without gradients first.",
        name(), *sizes));
  }
  if (accesses_.has_hidden_draws()) {
    throw std::runtime_error(format(
        "the recomputed region '{}' runs one of cuDNN's recurrent layers with dropout, whose "
        "random state cannot be rewound, so a replay would draw other masks. Leave the layer out "
        "of the region, or run it under torch.backends.cudnn.flags(enabled=False).",
        name()));
  }
}

/// Only a graph that is kept is likely to be replayed again. A watch on the weights of any other
/// would cost the update checksums, and so would one that backward's own kernels set off.
void Region::resume_watching() {
  if (is_running_) {
    return;
  }
  if (!is_backward_running()) {
    accesses_.start_watching();
  } else if (autograd::get_current_graph_task_keep_graph()) {
    autograd::Engine::get_default_engine().queue_callback([weak = weak_from_this()] {
      if (const std::shared_ptr<Region> region = weak.lock()) {
        const std::scoped_lock lock(region->mutex_);
        region->accesses_.start_watching();
      }
    });
  }
}

std::vector<at::Tensor> Region::replay(const Packer& on_saved) {
  require_replayable();
  // Backward may ask on any of the region's streams, and the code expects the one that it had.
  const c10::OptionalStreamGuard on_stream(accesses_.streams().first());
  const OpCallback hidden_from_outer_regions(nullptr, /*isolated=*/true);
  const std::vector<ReadWriteSet::External> written = accesses_.stop_watching();
  const std::vector<at::Tensor> inputs = load_inputs();
  const RewoundBuffers buffers(accesses_);
  const auto restore = c10::make_scope_exit([present = context_.swap_in()] {
    present.install();
    --replay_depth;
  });
  ++replay_depth;
  const c10::AutoGradMode gradients(true);

  DrawScope draws(draws_, DrawScope::Generators::kAdvanced);
  ReadWriteSet replayed(inputs, nullptr);
  // An error from the hooks would have to cross the user's code, so it waits until that has ended.
  std::string difference;
  std::size_t count = 0;
  const std::shared_ptr<void> hooks =
      function_->pack_saved_tensors([&](const at::Tensor& tensor) -> Unpacker {
        if (count == signatures_.size()) {
          difference = format("it saves more than the {} tensors that it did", count);
        } else if (const Signature signature(tensor); signature != signatures_[count]) {
          difference = format("saved tensor {} was {} and is now {}", count,
                              signatures_[count].text(), signature.text());
        }
        ++count;
        draws.next_phase();
        replayed.note_made(tensor);
        return difference.empty() ? on_saved(tensor) : nullptr;
      });
  const OpCallback callback(&replayed, /*isolated=*/true);
  std::vector<at::Tensor> outputs = function_->replay(inputs);
  if (const auto type = replayed.used_unchanged(written)) {
    throw modified(*type);
  }
  if (difference.empty() && count < signatures_.size()) {
    difference = format("it saved {} tensors and now saves {}", signatures_.size(), count);
  }
  if (const auto type = accesses_.replaced_in(replayed); type && difference.empty()) {
    difference = format("it reads another tensor in place of one of type {}", *type);
  }
  if (const auto type = accesses_.left_unwritten_by(replayed); type && difference.empty()) {
    difference = format("it reads a tensor ({}) without first filling it, as it did", *type);
  }
  if (!difference.empty()) {
    throw mismatch(difference);
  }
  resume_watching();
  return outputs;
}

std::vector<at::Tensor> Region::replay_whole() {
  const std::scoped_lock lock(mutex_);
  return replay(keep_saved_tensor);
}

void Region::fill_placeholders() {
  auto failed = c10::make_scope_exit([&] { clear_placeholders(); });
  // With several streams, the rest of the code may hold waits that keep its memory safe.
  const bool may_stop =
      is_running_ || !(accesses_.writes_after_last_save() || accesses_.streams().has_several());
  std::size_t next = 0;
  replay([&](const at::Tensor& tensor) -> Unpacker {
    at::Tensor data = tensor.tensor_data();
    if (const std::shared_ptr<Placeholder> placeholder = placeholders_[next++].lock()) {
      placeholder->tensor = data;
    }
    if (next == placeholders_.size() && may_stop) {
      return nullptr;
    }
    // For a gradient that the region takes within itself.
    return [data = std::move(data)] { return data; };
  });
  failed.release();
}

void Region::clear_placeholders() {
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<Placeholder>& weak : placeholders_) {
    if (const std::shared_ptr<Placeholder> placeholder = weak.lock()) {
      placeholder->tensor.reset();
    }
  }
}

at::Tensor Region::unpack(Placeholder& placeholder) {
  placeholder.version.check();
  const std::scoped_lock lock(mutex_);
  const bool in_backward = is_backward_running();
  if (!placeholder.tensor.defined()) {
    fill_placeholders();
    if (in_backward) {
      autograd::Engine::get_default_engine().queue_callback([weak = weak_from_this()] {
        if (const std::shared_ptr<Region> region = weak.lock()) {
          region->clear_placeholders();
        }
      });
    }
  }
  at::Tensor tensor = placeholder.tensor;
  if (is_running_) {
    accesses_.note_made(tensor);
  }
  // Ordinarily the placeholder is freed once its node has run, and until then may be read again.
  if (!in_backward) {
    clear_placeholders();
  } else if (autograd::get_current_graph_task_keep_graph()) {
    placeholder.tensor.reset();
  }
  return tensor;
}

}  // namespace refleet::detail

bool refleet::is_recomputing() {
  return detail::replay_depth > 0;
}
