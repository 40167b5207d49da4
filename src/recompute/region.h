// A *region* is one call of recompute(), what torch.utils.checkpoint calls a checkpoint. Its first
// run stores its inputs but no saved tensors; when backward needs one, the region is *replayed*.
#pragma once

#include <refleet/detail/region_function.h>
#include <torch/csrc/autograd/edge.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "interop/autograd/saved_tensors.h"
#include "interop/tensor/random_draws.h"
#include "recompute/read_write_set.h"
#include "recompute/replay_context.h"

namespace refleet::detail {

/// Stores the input with this index in its own way. An empty result leaves it to autograd.
using InputKeeper = std::function<Unpacker(std::size_t index, const at::Tensor& input)>;

/// Owned by its placeholders, so it is freed when backward is done with them.
class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(std::shared_ptr<RegionFunction> function, const std::vector<at::Tensor>& inputs,
         bool preserve_rng_state);

  /// The first run. Call it once, with the constructor's inputs.
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs, const InputKeeper& keeper);
  /// Replays the region to its end, with a new graph that keeps its saved tensors.
  std::vector<at::Tensor> replay_whole();

  [[nodiscard]] bool writes_an_input() const { return writes_an_input_; }
  [[nodiscard]] std::runtime_error mismatch(const std::string& difference) const;
  [[nodiscard]] std::string name() const { return function_->name(); }

 private:
  struct Placeholder;

  struct Signature {
    explicit Signature(const at::Tensor& tensor);
    [[nodiscard]] std::string text() const;
    bool operator==(const Signature&) const = default;

    c10::ScalarType dtype;
    c10::Device device;
    c10::DimVector sizes;
  };

  struct Input {
    Unpacker load;
    /// Where its gradient goes. Not for a leaf, which is loaded as it is.
    torch::autograd::Edge edge;
    /// The index of the first input that is the same tensor.
    std::size_t first = 0;
    TensorMeta meta;
    /// The input's old contents, if the region writes it.
    c10::Storage original;
  };

  void keep_inputs(const std::vector<at::Tensor>& inputs, const InputKeeper& keeper);
  void keep_overwritten_inputs(const std::vector<at::Tensor>& inputs);
  [[nodiscard]] std::vector<at::Tensor> load_inputs() const;
  [[nodiscard]] std::runtime_error modified(const std::string& type) const;
  void require_replayable() const;
  void resume_watching();
  std::vector<at::Tensor> replay(const Packer& on_saved);
  at::Tensor unpack(Placeholder& placeholder);
  void fill_placeholders();
  void clear_placeholders();

  std::shared_ptr<RegionFunction> function_;
  ReplayContext context_;
  bool preserves_rng_state_;
  DrawLog draws_;
  ReadWriteSet accesses_;
  std::vector<Input> inputs_;
  bool writes_an_input_ = false;
  bool is_running_ = false;
  /// Both in the order of saving.
  std::vector<Signature> signatures_;
  std::vector<std::weak_ptr<Placeholder>> placeholders_;
  std::recursive_mutex mutex_;
};

/// The first run for use_reentrant=True. Autograd is on, so that it takes the plain path and its
/// results have the plain flags. One node then replaces its graph, and gets every edge that left
/// that graph, so weights and captured tensors receive their gradients as inputs do.
std::vector<at::Tensor> run_reentrant(const std::shared_ptr<Region>& region,
                                      const std::vector<at::Tensor>& inputs,
                                      const InputKeeper& keeper);

}  // namespace refleet::detail
