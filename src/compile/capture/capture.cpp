#include "compile/capture/capture.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <set>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "backend/memory_meter.h"
#include "base/format.h"
#include "base/refusal.h"
#include "compile/capture/tracer.h"
#include "interop/dispatch/dispatch_mode.h"
#include "interop/dispatch/op_mode.h"
#include "ir/verifier.h"

namespace refleet::detail {
namespace {

/// After this many attempts in which placeholders reached guards, no saved tensor is evicted.
constexpr int kMostAttemptsWithPlaceholders = 3;

bool mentions(const std::exception& error, std::string_view text) {
  return std::string_view(error.what()).find(text) != std::string_view::npos;
}

/// Repeats a capture, with fewer savings each time, until neither placeholders nor shape inference
/// can have affected its result.
class Capturer {
 public:
  Capturer(StepFunction& function, const CallInputs& inputs, const CaptureOptions& options)
      : function_(function), inputs_(inputs), options_(options), large_bytes_(options.large_bytes) {
    if (options.earlier != nullptr &&
        std::ranges::none_of(options.earlier->ops, &Op::is_inferred)) {
      large_bytes_ = kUnlimitedBytes;
    }
  }

  Capture run() {
    for (attempts_ = 1;; ++attempts_) {
      if (std::optional<Capture> result = attempt()) {
        verify(result->program);
        result->peak_bytes = peak_bytes_;
        return std::move(*result);
      }
    }
  }

 private:
  /// Returns nothing if another attempt is needed.
  std::optional<Capture> attempt() {
    Capture result;
    result.program.device = inputs_.device;
    const FreshAutocastCache casts;
    const auto meter = MemoryMeter::start(inputs_.device, options_.resident_bytes);
    const auto note_peak =
        c10::make_scope_exit([&] { peak_bytes_ = std::max(peak_bytes_, meter->peak()); });
    Tracer tracer(result.program, function_, *meter, keep_real_, options_.earlier, large_bytes_);
    try {
      Returned returned = run_step(tracer);
      if (tracer.refusal()) {
        throw CaptureError(*tracer.refusal());
      }
      if (const std::set<int> needed = tracer.placeholders().behind_guards(); !needed.empty()) {
        keep_real_.insert(needed.begin(), needed.end());
        evicts_saved_ = attempts_ < kMostAttemptsWithPlaceholders;
        return std::nullopt;
      }
      tracer.finish(std::move(returned.tensors));
      result.layout = std::move(returned.layout);
      result.signature = std::move(returned.signature);
      result.plain_peak_bytes = tracer.plain_peak_bytes();
      return result;
    } catch (const std::exception& error) {
      if (function_.is_interruption(error)) {
        throw;
      }
      if (tracer.has_inferred()) {
        large_bytes_ = kUnlimitedBytes;
        --attempts_;
        return std::nullopt;
      }
      explain(error, tracer);
      const bool blames_placeholders =
          evicts_saved_ && ((in_backward_ && tracer.placeholders().may_have_caused_error()) ||
                            mentions(error, "saved tensor hooks"));
      if (!blames_placeholders) {
        throw;
      }
      evicts_saved_ = false;
      return std::nullopt;
    }
  }

  Returned run_step(Tracer& tracer) {
    for (std::size_t index = 0; index < inputs_.tensors.size(); ++index) {
      tracer.add_input(inputs_.tensors[index], inputs_.is_rebased(index));
    }
    for (const at::Generator& generator : options_.generators) {
      tracer.add_generator(generator);
    }
    std::vector<at::Tensor> arguments;
    arguments.reserve(inputs_.arguments.size());
    for (const int place : inputs_.arguments) {
      arguments.push_back(inputs_.tensors[place]);
    }
    try {
      run_traced(tracer, arguments);
      return function_.finish();
    } catch (...) {
      function_.abandon();
      throw;
    }
  }

  void run_traced(Tracer& tracer, const std::vector<at::Tensor>& arguments) {
    in_backward_ = false;
    // Backward then runs on this thread, on any device, and its ops come in one order.
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    const bool was_threaded = autograd.get_multithreading_enabled();
    const auto restore =
        c10::make_scope_exit([&] { autograd.set_multithreading_enabled(was_threaded); });
    autograd.set_multithreading_enabled(false);
    const std::shared_ptr<void> packing =
        evicts_saved_ ? function_.pack_saved_tensors(tracer.placeholders().packer()) : nullptr;
    const DispatchMode mode(tracer, DispatchMode::Purpose::kCapture);
    const at::Tensor loss = function_.forward(arguments);
    require_trainable(loss);
    tracer.before_backward(loss);
    in_backward_ = true;
    function_.backward(loss);
    in_backward_ = false;
  }

  /// Throws a CaptureError if `error` is due to something that cannot be captured.
  void explain(const std::exception& error, const Tracer& tracer) const {
    if (tracer.refusal()) {
      throw CaptureError(*tracer.refusal());
    }
    if (const auto* refusal = dynamic_cast<const Refusal*>(&error)) {
      throw refusal->at({});
    }
    if (mentions(error, kForbiddenAccessText)) {
      throw Refusal(
          "it reaches into a tensor's memory without an op, so a program would not see the values "
          "change. tolist(), numpy(), data_ptr(), torch.tensor() of tensors and hand-bound or "
          "Triton kernels do that, as do ctc_loss, tensor_split and packed sequences when their "
          "sizes are tensors, and cuDNN's recurrent layers",
          "Use tensor ops (torch.stack for torch.tensor), pass sizes as plain integers, register "
          "the kernel with torch.library, call the step under "
          "torch.backends.cudnn.flags(enabled=False)")
          .at(function_.location_of(error));
    }
  }

  StepFunction& function_;
  const CallInputs& inputs_;
  const CaptureOptions& options_;
  std::int64_t large_bytes_;
  int attempts_ = 0;
  bool evicts_saved_ = true;
  bool in_backward_ = false;
  std::set<int> keep_real_;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace

void StepFunction::backward(const at::Tensor& loss) {
  loss.backward();
}

bool StepFunction::has_post_accumulate_hooks(const at::Tensor& leaf) const {
  return torch::autograd::impl::post_acc_grad_hooks(leaf) != nullptr;
}

void require_trainable(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1) {
    throw std::invalid_argument(format(
        "the loss must be a scalar, but the step returned {}; reduce it with mean() or sum()",
        loss.defined() ? TensorMeta::of(loss).type_name() : "an undefined tensor"));
  }
  if (!loss.requires_grad()) {
    throw std::invalid_argument(
        c10::GradMode::is_enabled()
            ? "the loss does not require a gradient: it is detached, or every weight that it "
              "depends on is frozen"
            : "the loss does not require a gradient, because gradients are off; call the step "
              "outside no_grad, or call the loss function itself to evaluate");
  }
}

Capture capture(StepFunction& function, const CallInputs& inputs, const CaptureOptions& options) {
  // The capturing DispatchMode and the default generators are process-wide.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return Capturer(function, inputs, options).run();
}

}  // namespace refleet::detail
