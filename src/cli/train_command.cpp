#include "cli/train_command.h"

#include <refleet/refleet.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <format>
#include <iostream>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "cli/byte_gpt.h"
#include "cli/printable.h"
#include "cli/progress_bar.h"
#include "cli/read_file.h"
#include "fleet/sizes.h"

namespace refleet::cli {
namespace {

using detail::format_bytes;

constexpr std::uint64_t kMostTextBytes = std::uint64_t{2} << 30U;
constexpr std::int64_t kBatch = 16;
constexpr double kLearningRate = 3e-3;
constexpr std::int64_t kWarmUpSteps = 10;
constexpr std::int64_t kSampleBytes = 240;
constexpr double kSampleTemperature = 0.7;

std::string load_text(const std::optional<std::string>& path) {
  if (!path) {
    return
#include "default_text.inc"
        ;
  }
  std::string text = read_file(*path, kMostTextBytes);
  if (constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
      text.starts_with(kByteOrderMark)) {
    text.erase(0, kByteOrderMark.size());
  }
  if (text.size() < 2) {
    throw std::invalid_argument(std::format(
        "cannot use '{}': it is too short; predicting a next byte takes at least two", *path));
  }
  return text;
}

/// Random stretches of the text, and the same one byte on.
std::pair<at::Tensor, at::Tensor> draw_batch(const at::Tensor& text, std::int64_t length) {
  const at::Tensor starts = at::randint(text.size(0) - length, {kBatch, 1}, at::kLong);
  const at::Tensor rows = text.take(starts + at::arange(length + 1)).to(at::kLong);
  return {rows.narrow(1, 0, length).contiguous(), rows.narrow(1, 1, length).contiguous()};
}

/// Warms up, then falls in a line to a tenth.
double learning_rate(std::int64_t step, std::int64_t steps) {
  const auto now = static_cast<double>(step);
  return kLearningRate * std::min(now / kWarmUpSteps, 1 - (0.9 * now / static_cast<double>(steps)));
}

std::string sample(ByteGpt& model, const at::Tensor& text, std::int64_t length) {
  const torch::NoGradGuard no_grad;
  model.eval();
  at::Tensor bytes = draw_batch(text, length).first[0];
  std::string drawn;
  for (std::int64_t count = 0; count < kSampleBytes; ++count) {
    const at::Tensor logits = model.forward(bytes.unsqueeze(0))[0][-1];
    const at::Tensor next = (logits / kSampleTemperature).softmax(0).multinomial(1);
    bytes = at::cat({bytes.slice(0, 1), next});
    drawn += static_cast<char>(next.item<std::int64_t>());
  }
  return printable(drawn);
}

}  // namespace

void train(const TrainOptions& options) {
  const Budget budget(options.memory_budget);
  std::string bytes = load_text(options.text);
  const at::Tensor text = at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
  const std::int64_t length = std::min(ByteGpt::kContext, text.size(0) - 1);

  at::manual_seed(options.seed);
  ByteGpt model;
  torch::optim::AdamW optimizer(model.parameters(),
                                torch::optim::AdamWOptions().betas({0.9, 0.95}));
  auto step = compile(
      [&](const at::Tensor& inputs, const at::Tensor& targets) {
        return at::cross_entropy_loss(model.forward(inputs).flatten(0, 1), targets.flatten());
      },
      model, {.memory_budget = budget});

  const auto [example_inputs, example_targets] = draw_batch(text, length);
  step.prepare(example_inputs, example_targets);
  std::cout << std::format("Training a GPT on {} of text, {} x {} bytes a step.\n\n",
                           format_bytes(text.size(0)), kBatch, length)
            << step.report() << '\n';

  const ProgressBar progress(options.steps, kBatch * length);
  std::int64_t peak = 0;
  for (std::int64_t number = 1; number <= options.steps; ++number) {
    const auto [inputs, targets] = draw_batch(text, length);
    optimizer.zero_grad();
    const at::Tensor loss = step(inputs, targets);
    torch::nn::utils::clip_grad_norm_(model.parameters(), 1.0);
    optimizer.param_groups()[0].options().set_lr(learning_rate(number, options.steps));
    optimizer.step();
    peak = std::max(peak, step.report().measured_peak_bytes);
    progress.show(number, loss.item<double>());
  }

  const Report report = step.report();
  std::cout << std::format(
      "\nMeasured peak {} ({}; the plain step needs {}).\n\nSample:\n{}\n", format_bytes(peak),
      report.budget_bytes ? "budget " + format_bytes(*report.budget_bytes) : "no fixed budget",
      format_bytes(report.plain_peak_bytes), sample(model, text, length));
}

}  // namespace refleet::cli
