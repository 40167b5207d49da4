#include "train/gradients/reducer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "base/format.h"

namespace refleet::detail {
namespace {

constexpr std::size_t kMessageBytes = std::size_t{32} << 20U;

std::string describe_place(const double* header) {
  constexpr std::array kDoings{"setting up parameters",
                               "reducing gradients",
                               "in step()",
                               "averaging weights",
                               "in synchronize()",
                               "saving",
                               "loading"};
  const bool known = header[0] >= 0 && header[0] < kDoings.size();
  return format("{} after {} updates",
                known ? kDoings.at(static_cast<std::size_t>(header[0])) : "elsewhere", header[1]);
}

std::pair<std::string, std::string> first_difference(const std::string& left,
                                                     const std::string& right) {
  std::istringstream lefts(left);
  std::istringstream rights(right);
  const auto next = [](std::istringstream& lines) {
    std::string line;
    return std::getline(lines >> std::ws, line) ? line : "nothing more";
  };
  std::pair<std::string, std::string> lines;
  while (lines.first == lines.second && (lefts || rights)) {
    lines = {next(lefts), next(rights)};
  }
  return lines;
}

}  // namespace

Reducer::Reducer(Group group, c10::Device device) : group_(std::move(group)), device_(device) {
  if (size() > 1) {
    constexpr std::int64_t kHeaderNumbers = 2 + std::tuple_size_v<Numbers>;
    header_ = at::empty({kHeaderNumbers}, at::device(device).dtype(at::kDouble));
    headers_ = at::empty({size() * kHeaderNumbers}, header_.options());
  }
}

Wait Reducer::watched(const std::function<Wait()>& start, const at::Tensor& sent) {
  const auto attempt = [this](const auto& call) {
    if (std::exchange(broken_, true)) {
      throw std::runtime_error("an earlier collective of this optimizer failed; restart the job");
    }
    call();
    broken_ = false;
  };
  Wait wait;
  attempt([&] { wait = start(); });
  bytes_sent_ += static_cast<std::int64_t>(sent.nbytes());
  return [attempt, wait = std::move(wait)] { attempt(wait); };
}

Wait Reducer::start_sum(const at::Tensor& flat) {
  return watched([&] { return start_all_reduce(group_, flat); }, flat);
}

at::Tensor Reducer::gather(const at::Tensor& flat) {
  const at::Tensor sent = flat.to(device_);
  const at::Tensor received = at::empty({size() * sent.numel()}, sent.options());
  watched([&] { return start_all_gather(group_, received, sent); }, sent)();
  return received.view({size(), sent.numel()});
}

void Reducer::broadcast(const at::Tensor& tensor) const {
  const at::Tensor own = tensor.detach().to(device_);
  const at::Tensor sent = own.clone();
  group_.broadcast(sent);
  // A write would spoil a forward that has read the tensor already.
  if (!sent.equal(own)) {
    tensor.detach().copy_(sent);
  }
}

Reducer::Meeting Reducer::start_meeting(Purpose purpose, const Numbers& numbers) {
  if (size() == 1) {
    return [numbers] { return numbers; };
  }
  std::vector<double> own{static_cast<double>(purpose),
                          static_cast<double>(purpose == Purpose::kLoad ? 0 : windows_)};
  own.insert(own.end(), numbers.begin(), numbers.end());
  header_.copy_(at::from_blob(own.data(), header_.sizes(), at::kDouble));
  const auto start = [&] { return start_all_gather(group_, headers_, header_); };
  // Saving leaves no trace in the counters.
  bytes_sent_ -= purpose == Purpose::kSave || purpose == Purpose::kLoad
                     ? static_cast<std::int64_t>(header_.nbytes())
                     : 0;
  return [this, wait = watched(start, header_)] {
    wait();
    return sum_headers();
  };
}

Reducer::Numbers Reducer::sum_headers() const {
  const at::Tensor all = headers_.cpu();
  const auto* first = all.const_data_ptr<double>();
  Numbers sums{};
  for (int rank = 0; rank < size(); ++rank) {
    const double* header = first + (rank * header_.numel());
    if (header[0] != first[0] || header[1] != first[1]) {
      throw std::runtime_error(format(
          "the ranks are out of step: rank 0 is {}, and rank {} is {}. Give every rank the same "
          "number of batches, and make the same calls on all of them",
          describe_place(first), rank, describe_place(header)));
    }
    std::ranges::transform(sums, std::span(header + 2, sums.size()), sums.begin(), std::plus());
  }
  return sums;
}

void Reducer::require_same(const std::string& description) {
  if (size() == 1) {
    return;
  }
  const auto not_counted = c10::make_scope_exit([this, was = bytes_sent_] { bytes_sent_ = was; });
  handshake(Purpose::kSetUp);
  const auto longest = gather(at::tensor(std::ssize(description), at::kLong)).max();
  const at::Tensor padded = at::zeros({longest.item<std::int64_t>() + 1}, at::kByte);
  std::memcpy(padded.mutable_data_ptr(), description.data(), description.size());
  const at::Tensor all = gather(padded).cpu();
  const auto text_of = [&](int rank) {
    return std::string(static_cast<const char*>(all[rank].const_data_ptr()));
  };
  for (int rank = 1; rank < size(); ++rank) {
    if (text_of(rank) != text_of(0)) {
      const auto [first, other] = first_difference(text_of(0), text_of(rank));
      throw std::invalid_argument(
          format("the ranks' strategies, optimizers or models differ: rank 0 has `{}` where "
                 "rank {} has `{}`. Set all of them up alike",
                 first, rank, other));
    }
  }
}

void Reducer::sum(const std::vector<at::Tensor>& tensors, bool in_half) {
  struct Message {
    std::vector<at::Tensor> tensors;
    std::size_t bytes = 0;
  };
  std::map<c10::ScalarType, Message> messages;
  for (const at::Tensor& tensor : tensors) {
    Message& message = messages[tensor.scalar_type()];
    message.tensors.push_back(tensor);
    message.bytes += tensor.nbytes();
    if (message.bytes >= kMessageBytes) {
      sum_joined(std::exchange(message, {}).tensors, in_half);
    }
  }
  for (const auto& [dtype, message] : messages) {
    if (message.bytes > 0) {
      sum_joined(message.tensors, in_half);
    }
  }
}

void Reducer::sum_joined(const std::vector<at::Tensor>& tensors, bool in_half) {
  std::vector<at::Tensor> pieces;
  pieces.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    pieces.push_back(tensor.reshape(-1).to(device_));
  }
  at::Tensor flat = at::cat(pieces);
  at::Tensor half;
  if (in_half && flat.scalar_type() == at::kFloat) {
    half = flat.to(at::kHalf);
    start_sum(half)();
  }
  if (half.defined() && half.isfinite().all().item<bool>()) {
    flat = half;
  } else {
    start_sum(flat)();
  }
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    tensor.copy_(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += tensor.numel();
  }
}

void Reducer::list_state(StateFields& fields) {
  fields.count("windows", windows_);
  fields.count("bytes_sent", bytes_sent_);
}

}  // namespace refleet::detail
