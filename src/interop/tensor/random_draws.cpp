#include "interop/tensor/random_draws.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <optional>
#include <shared_mutex>
#include <span>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "interop/dispatch/op_info.h"
#include "interop/tensor/arguments.h"
#include "interop/tensor/generators.h"

namespace refleet::detail {
namespace {

thread_local DrawScope* innermost_draw_scope = nullptr;

/// Each draw holds the lock, so that none is under way as a reservation begins or ends.
std::shared_mutex reservations_mutex;
std::vector<const ReservedGenerator*> reserved_generators;
thread_local bool holds_reservations = false;

/// `generator` is the op's argument of that name, if it has one. Returns nothing for a call that
/// does not itself draw from a generator that we know.
std::optional<Draw> describe_draw(const c10::OperatorHandle& op,
                                  std::span<const c10::IValue> arguments,
                                  const c10::IValue* generator) {
  static const std::optional<c10::DeviceType> accelerator = at::getAccelerator();
  c10::Device device = c10::kCPU;
  std::size_t sizes = 0;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (tensor.defined()) {
      device = device.is_cpu() ? tensor.device() : device;
      const bool has_sizes = !tensor.is_meta() && !tensor.is_nested();
      sizes = c10::hash_combine(sizes, has_sizes ? c10::get_hash(tensor.sizes()) : 0);
    }
  });
  // On the CPU, an op that takes no generator draws only through others that do.
  if ((device.is_cpu() ? generator == nullptr : device.type() != accelerator) ||
      has_dropout_off(op, arguments)) {
    return std::nullopt;
  }
  const bool is_given = generator != nullptr && generator->isGenerator();
  return Draw{.op = op,
              .generator = is_given ? generator->toGenerator() : default_generator(device),
              .sizes = sizes};
}

void record_draw(Draw& draw, c10::IValue* argument, c10::function_ref<void()> kernel) {
  if (argument != nullptr && draw.generator.device().is_cpu()) {
    const BorrowedGenerator borrowed(draw.generator);
    draw.before = borrowed.generator().clone();
    *argument = borrowed.generator();
    kernel();
  } else {
    draw.before = copy_of(draw.generator);
    kernel();
    draw.after = state_bytes(draw.generator);
  }
}

/// Returns the state after the op, and leaves the draw's generator as it is.
at::Generator repeat_draw(const Draw& draw, c10::IValue* argument,
                          c10::function_ref<void()> kernel) {
  at::Generator state;
  if (argument != nullptr) {
    state = draw.before.clone();
    *argument = state;
    kernel();
  } else {
    const auto restore = c10::make_scope_exit(
        [&, present = copy_of(draw.generator)] { assign_state(draw.generator, present); });
    assign_state(draw.generator, draw.before);
    kernel();
    state = copy_of(draw.generator);
  }
  if (!draw.after.empty()) {
    require_same_draw(draw.op.schema().name(), state.device(), draw.after, state_bytes(state));
  }
  return state;
}

}  // namespace

/// It sits on BackendSelect. That key is on for every thread, so no thread's state need change, and
/// it is below autograd and Python's modes, so tracers never see the generators that we pass.
struct RandomOpKernel {
  static void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto kernel = [&] {
      constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                           c10::DispatchKey::BackendSelect);
      op.redispatchBoxed(keys & kBelow, stack);
    };
    const c10::BackendComponent backend = keys.highestBackendKey();
    const bool is_on_device =
        backend > c10::BackendComponent::CPUBit && backend != c10::BackendComponent::MetaBit;
    const auto lock = is_on_device ? lock_device_draws() : std::unique_lock<std::recursive_mutex>();
    DrawScope* const scope = innermost_draw_scope;
    const auto arguments = std::span(*stack).last(op.schema().arguments().size());
    const std::optional<int> position = op.schema().argumentIndexWithName("generator");
    c10::IValue* const argument = position ? &arguments[*position] : nullptr;
    if (scope == nullptr) {
      if (argument == nullptr || holds_reservations) {
        kernel();
      } else {
        run_unless_reserved(op, arguments, *argument, kernel);
      }
      return;
    }
    std::optional<Draw> draw = describe_draw(op, arguments, argument);
    if (scope->substitute_.defined() && draw && argument != nullptr &&
        draw->generator == scope->replaced_) {
      *argument = scope->substitute_;
    }
    if (!draw || scope->substitute_.defined()) {
      kernel();
      return;
    }
    DrawScope* replaying = scope;
    while (replaying != nullptr && replaying->replayed_ == nullptr) {
      replaying = replaying->outer_;
    }
    // What the op calls in turn is part of this draw.
    innermost_draw_scope = nullptr;
    const auto reopen = c10::make_scope_exit([&] { innermost_draw_scope = scope; });
    if (const Draw* past = replaying == nullptr ? nullptr : replaying->take_like(*draw)) {
      draw = *past;
      const at::Generator state = repeat_draw(*past, argument, kernel);
      if (replaying->generators_ == DrawScope::Generators::kAdvanced) {
        assign_state(past->generator, state);
      }
    } else {
      record_draw(*draw, argument, kernel);
    }
    for (DrawScope* inner = scope; inner != replaying; inner = inner->outer_) {
      draw->phase = inner->phase_;
      inner->recorded_->push_back(*draw);
    }
  }

  static void run_unless_reserved(const c10::OperatorHandle& op,
                                  std::span<const c10::IValue> arguments, c10::IValue& argument,
                                  c10::function_ref<void()> kernel) {
    const std::shared_lock lock(reservations_mutex);
    holds_reservations = true;
    const auto release = c10::make_scope_exit([] { holds_reservations = false; });
    for (const ReservedGenerator* reserved : reserved_generators) {
      if (const auto draw = describe_draw(op, arguments, &argument);
          draw && draw->generator == reserved->generator_ &&
          reserved->thread_ != std::this_thread::get_id()) {
        argument = reserved->stand_in_;
      }
    }
    kernel();
  }

  /// Once and for good, as the library loads: a capture records each op's dispatch keys, which must
  /// not differ in the next. Factories have a kernel on this key, and draw through in-place ops.
  static bool register_all() {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
      if (op && op->hasTag(at::Tag::nondeterministic_seeded) &&
          !has_fact(name.name, OpFact::kHidesRngState) &&
          !op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) &&
          !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
        registrations.push_back(dispatcher.registerImpl(
            name, c10::DispatchKey::BackendSelect,
            c10::KernelFunction::makeFromBoxedFunction<&run>(), std::nullopt, nullptr, "refleet"));
      }
    }
    return true;
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): as torch's own registrations
[[maybe_unused]] static const bool kHasRandomOpKernels = RandomOpKernel::register_all();

DrawScope::DrawScope(DrawLog* log) : outer_(innermost_draw_scope), recorded_(log) {
  innermost_draw_scope = log != nullptr ? this : outer_;
}

DrawScope::DrawScope(const DrawLog& log, Generators generators)
    : outer_(std::exchange(innermost_draw_scope, this)), replayed_(&log), generators_(generators) {}

DrawScope::DrawScope(at::Generator replaced, at::Generator substitute)
    : outer_(std::exchange(innermost_draw_scope, this)),
      replaced_(std::move(replaced)),
      substitute_(std::move(substitute)) {}

DrawScope::~DrawScope() {
  innermost_draw_scope = outer_;
}

const Draw* DrawScope::take_like(const Draw& draw) {
  const DrawLog& log = *replayed_;
  for (std::size_t index = next_; index < log.size() && log[index].phase <= phase_; ++index) {
    const Draw& past = log[index];
    if (past.phase == phase_ && past.op == draw.op && past.generator == draw.generator &&
        past.sizes == draw.sizes) {
      next_ = index + 1;
      return &past;
    }
  }
  return nullptr;
}

ReservedGenerator::ReservedGenerator(at::Generator generator) : generator_(std::move(generator)) {
  const std::scoped_lock lock(reservations_mutex);
  stand_in_ = copy_of(generator_);
  first_state_ = state_bytes(stand_in_);
  reserved_generators.push_back(this);
}

// NOLINTNEXTLINE(bugprone-exception-escape): it copies between two generators of one kind
ReservedGenerator::~ReservedGenerator() {
  const std::scoped_lock lock(reservations_mutex);
  std::erase(reserved_generators, this);
  if (state_bytes(stand_in_) != first_state_) {
    assign_state(generator_, stand_in_);
  }
}

std::unique_lock<std::recursive_mutex> lock_device_draws() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

void require_same_draw(std::string_view op, c10::Device device, const std::string& first_after,
                       const std::string& second_after) {
  if (first_after != second_after) {
    throw std::runtime_error(format(
        "{} cannot be recomputed with the random numbers that it had in forward: another thread "
        "has used the generator of {} at the same moment. Give that thread a generator of its own.",
        op, device.str()));
  }
}

}  // namespace refleet::detail
