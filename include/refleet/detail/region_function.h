// What the C++ and Python front ends hand to the core of recompute(). Not a public interface.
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

/// The user's code in one region.
class RegionFunction {
 public:
  /// An empty result asks the hooks to unwind the user's code, since the replay has all it needs.
  using Packer = std::function<std::function<at::Tensor()>(const at::Tensor&)>;

  virtual ~RegionFunction() = default;

  /// Runs on the caller's own arguments, and returns the result's tensors.
  virtual std::vector<at::Tensor> run() = 0;
  /// The same on other tensors. It returns nothing if the packer stopped it.
  virtual std::vector<at::Tensor> replay(const std::vector<at::Tensor>& inputs) = 0;
  [[nodiscard]] virtual std::string name() const = 0;
  /// Hands saved tensors to `packer` for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> pack_saved_tensors(Packer packer);
};

/// How the C++ hooks unwind a replay. It is no std::exception, so that handlers let it pass.
struct ReplayComplete {};

struct RegionOptions {
  bool use_reentrant = false;
  bool preserve_rng_state = true;
  /// By input, or empty for none.
  std::vector<bool> offload{};
  std::optional<Group> partition{};
};

/// Returns the tensors to put in the result, in place of those that run() returned.
std::vector<at::Tensor> run_region(const std::shared_ptr<RegionFunction>& function,
                                   const std::vector<at::Tensor>& inputs,
                                   const RegionOptions& options);

/// Which of the inputs belong to the arguments at `indices`, given each input's argument.
std::vector<bool> select_offloaded(const std::vector<int>& argument_of_input, int argument_count,
                                   const std::vector<int>& indices);

/// Where each chunk of a sequence of layers ends. The layers after the last are not recomputed.
std::vector<std::size_t> chunk_ends(std::size_t layers, std::optional<int> segments);

/// While one lives under a capture, ops are not recomputed with the region around them.
class ExcludedOps {
 public:
  ExcludedOps();
  ExcludedOps(const ExcludedOps&) = delete;
  ExcludedOps& operator=(const ExcludedOps&) = delete;
  ~ExcludedOps();
};

}  // namespace refleet::detail
