// Runs a fused expression as a generated kernel. Each source is compiled once in a process, and is
// compared with ATen's ops on a sample before its first use.
#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "backend/cuda/accelerator_backend.h"
#include "backend/memory_meter.h"
#include "backend/reference.h"
#include "interop/dispatch/op_mode.h"

namespace refleet::detail {
namespace {

/// One source, compiled for one device.
struct CompiledSource {
  Launcher launcher;
  /// Why the kernel must not run, or empty if it may.
  std::string failure;
};

/// Does nothing, and returns false, if a tensor is not aligned as the source needs.
bool try_launch(const KernelSource& source, const Launcher& launcher,
                std::span<const at::Tensor> inputs, std::span<const at::Tensor> results) {
  Launch launch = source.launch;
  std::size_t index = 0;
  for (const std::span<const at::Tensor> tensors : {inputs, results}) {
    for (const at::Tensor& tensor : tensors) {
      const auto address = reinterpret_cast<std::intptr_t>(tensor.const_data_ptr());
      if (address % source.alignments[index] != 0) {
        return false;
      }
      launch.words[index++] += address;
    }
  }
  launcher(launch, inputs, results);
  return true;
}

/// A sum in another order can flip the rounding of all that follows it, so this asks only that
/// nearly all elements are near.
bool is_close(const at::Tensor& ours, const at::Tensor& theirs) {
  const at::Tensor found = ours.cpu().to(at::kDouble);
  const at::Tensor expected = theirs.cpu().to(at::kDouble);
  const auto typical = expected.nan_to_num(0, 0, 0).abs().mean().item<double>();
  constexpr double kTolerance = 0.03;
  constexpr double kShare = 0.99;
  const at::Tensor near = found.isclose(expected, kTolerance, kTolerance * typical, true);
  return near.to(at::kDouble).mean().item<double>() >= kShare;
}

bool agrees_with_aten(const FusedExpr& expr, SourceOptions options, const Launcher& launcher,
                      c10::Device device) {
  const KernelScope kernels;
  // Starting a meter makes the enclosing meters sample the allocator.
  const auto meter = MemoryMeter::start(device, kUnlimitedBytes);
  // An exact sum relies on its operand's zeros, which a sample lacks.
  const bool is_exact = expr.exact && !expr.reduces();
  const FusedExpr small = shrunk(expr);
  std::vector<at::Tensor> inputs;
  for (const FusedExpr::Load& load : small.loads) {
    TensorMeta meta = small.meta_of(load);
    meta.offset = options.is_aligned ? 0 : 1;
    inputs.push_back(sample_tensor(device, meta, static_cast<int>(inputs.size()), is_exact));
  }
  std::vector<at::Tensor> results;
  results.reserve(small.results.size());
  for (const FusedExpr::Result& result : small.results) {
    results.push_back(sample_tensor(device, result.meta, -1, /*with_edge_cases=*/true));
  }
  return try_launch(write_kernel(small, options), launcher, inputs, results) &&
         std::ranges::equal(results, evaluate_with_aten(small, inputs, device),
                            is_exact ? same_bits : is_close);
}

class GeneratedKernel final : public FusedKernel {
 public:
  GeneratedKernel(FusedExpr expr, c10::Device device, Compiler compiler)
      : FusedKernel(std::move(expr), device), compiler_(compiler) {}

  void prepare() override {
    if (const std::string& failure = variant(true).compiled->failure; !failure.empty()) {
      throw KernelError(failure);
    }
  }

  void run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> results) override {
    for (const bool is_aligned : {true, false}) {
      const auto& [source, compiled] = variant(is_aligned);
      if (!compiled->failure.empty()) {
        TORCH_WARN_ONCE("refleet runs a fused kernel on ATen's ops: ", compiled->failure);
        break;
      }
      if (try_launch(source, compiled->launcher, inputs, results)) {
        return;
      }
    }
    for (std::size_t index = 0;
         const at::Tensor& flat : evaluate_with_aten(expr(), inputs, device())) {
      results[index++].as_strided({flat.numel()}, {1}).copy_(flat);
    }
  }

 private:
  struct Variant {
    KernelSource source;
    const CompiledSource* compiled = nullptr;
  };

  const Variant& variant(bool is_aligned) {
    const std::scoped_lock lock(mutex_);
    std::optional<Variant>& known = variants_.at(is_aligned ? 0 : 1);
    if (!known) {
      const SourceOptions options{.is_aligned = is_aligned,
                                  .has_64_bit_indices = needs_64_bit_indices(expr())};
      KernelSource source = write_kernel(expr(), options);
      const CompiledSource& compiled = compile(source.text, options);
      known = Variant{.source = std::move(source), .compiled = &compiled};
    }
    return *known;
  }

  const CompiledSource& compile(const std::string& text, SourceOptions options) const {
    static std::mutex mutex;
    static std::unordered_map<std::string, CompiledSource> known;
    const std::string key = device().str() + (expr().exact ? " exact " : " ") + text;
    const std::scoped_lock lock(mutex);
    if (const auto found = known.find(key); found != known.end()) {
      return found->second;
    }
    CompiledSource compiled;
    try {
      compiled.launcher = compiler_(text, device());
      if (!agrees_with_aten(expr(), options, compiled.launcher, device())) {
        compiled.failure = "the kernel " + expr().summary() + " differs from ATen's ops";
      }
    } catch (const KernelError& error) {
      compiled.failure = error.what();
    }
    return known[key] = std::move(compiled);
  }

  Compiler compiler_;
  std::mutex mutex_;
  std::array<std::optional<Variant>, 2> variants_;
};

}  // namespace

c10::intrusive_ptr<FusedKernel> AcceleratorBackend::make_kernel(FusedExpr expr,
                                                                c10::Device device) const {
  return c10::make_intrusive<GeneratedKernel>(std::move(expr), device, compiler_);
}

}  // namespace refleet::detail
