#include "simulated/flops.h"

#include <map>
#include <string_view>

namespace refleet::simulated {
namespace {

std::int64_t convolution_flops(const Call& call, const at::Tensor& output) {
  const auto argument = [&](std::string_view name) {
    return call.arguments[call.op.schema().argumentIndexWithName(name).value()];
  };
  const at::Tensor weight = argument("weight").toTensor();
  const at::Tensor filtered =
      argument("transposed").toBool() ? argument("input").toTensor() : output;
  return 2 * filtered.numel() * (weight.numel() / weight.size(0));
}

}  // namespace

std::int64_t flops_of(const Call& call, const torch::jit::Stack& results) {
  static const std::map<std::string_view, int> left_factors{
      {"aten::mm", 0},      {"aten::bmm", 0},      {"aten::addmm", 1},  {"aten::addmm_", 1},
      {"aten::baddbmm", 1}, {"aten::baddbmm_", 1}, {"aten::addbmm", 1}, {"aten::addbmm_", 1}};
  const std::string& name = call.op.schema().name();
  if (const auto left = left_factors.find(name); left != left_factors.end()) {
    return 2 * call.arguments[left->second].toTensor().numel() *
           call.arguments[left->second + 1].toTensor().size(-1);
  }
  if (name == "aten::convolution" || name == "aten::_convolution") {
    return convolution_flops(call, results[0].toTensor());
  }
  if (name == "aten::convolution_backward") {
    return convolution_flops(call, call.arguments[0].toTensor()) *
           std::ssize(tensors_in({results[0], results[1]}));
  }
  return 0;
}

}  // namespace refleet::simulated
