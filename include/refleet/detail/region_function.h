// The implementation of recompute(), shared by C++ and Python. Not a public interface.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/group.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace refleet::detail {

/// The user's function for one recomputed region.
class RegionFunction {
 public:
  /// A pack hook that returns its unpack function. It returns none to end the replay early.
  using Packer = std::function<std::function<at::Tensor()>(const at::Tensor&)>;

  virtual ~RegionFunction() = default;

  /// Runs on the caller's own arguments, and returns the result's tensors.
  virtual std::vector<at::Tensor> run() = 0;
  /// Runs again on `inputs`. Returns nothing if the packer ended the replay early.
  virtual std::vector<at::Tensor> replay(const std::vector<at::Tensor>& inputs) = 0;
  [[nodiscard]] virtual std::string name() const = 0;
  /// Installs `packer` as the saved-tensor hook while the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> pack_saved_tensors(Packer packer);
};

/// Thrown to end a C++ replay early. Not a std::exception, so that user handlers let it pass.
struct ReplayComplete {};

struct RegionOptions {
  bool use_reentrant = false;
  bool preserve_rng_state = true;
  /// Whether to offload each input. Empty means none.
  std::vector<bool> offload{};
  std::optional<Group> partition{};
};

/// Runs the region's forward. Returns the tensors that replace those from run() in the result.
std::vector<at::Tensor> run_region(const std::shared_ptr<RegionFunction>& function,
                                   const std::vector<at::Tensor>& inputs,
                                   const RegionOptions& options);

/// Which of the inputs belong to the arguments at `indices`, given each input's argument.
std::vector<bool> select_offloaded(const std::vector<int>& argument_of_input, int argument_count,
                                   const std::vector<int>& indices);

/// Where each chunk of a sequence of layers ends. The layers after the last are not recomputed.
std::vector<std::size_t> chunk_ends(std::size_t layers, std::optional<int> segments);

/// Ops that are captured while this guard lives are not recomputed with the enclosing region.
class ExcludedOps {
 public:
  ExcludedOps();
  ExcludedOps(const ExcludedOps&) = delete;
  ExcludedOps& operator=(const ExcludedOps&) = delete;
  ~ExcludedOps();
};

}  // namespace refleet::detail
