#include "train/gradients/reducer.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "train/state/state_tree.h"

namespace refleet::detail {
namespace {

/// A header's first number is its purpose, plus this times its flags.
constexpr double kPurposesPerFlag = 256;

/// Its second is the count of cycles, plus this times the identity.
constexpr double kCyclesPerIdentity = 0x1p40;

double purpose_in(const double* header) {
  return std::fmod(header[0], kPurposesPerFlag);
}

std::string describe_header(const double* header) {
  constexpr std::array kActivities{"setting up parameters",
                                   "reducing gradients",
                                   "in step()",
                                   "averaging weights",
                                   "in synchronize()",
                                   "saving",
                                   "loading",
                                   "in a GradScaler's step()",
                                   "taking the norm of sharded gradients"};
  const double purpose = purpose_in(header);
  const bool known = purpose >= 0 && purpose < kActivities.size();
  return format("{} after {} updates",
                known ? kActivities.at(static_cast<std::size_t>(purpose)) : "elsewhere",
                std::fmod(header[1], kCyclesPerIdentity));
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

at::Tensor joined(const std::vector<at::Tensor>& tensors, c10::Device device) {
  return at::cat(
      c10::fmap(tensors, [&](const at::Tensor& tensor) { return tensor.reshape(-1).to(device); }));
}

void copy_from_joined(const std::vector<at::Tensor>& tensors, const at::Tensor& flat) {
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    tensor.copy_(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += tensor.numel();
  }
}

}  // namespace

Reducer::Reducer(Group group, c10::Device device) : group_(std::move(group)), device_(device) {
  if (size() > 1) {
    constexpr std::int64_t kHeaderNumbers = 2 + std::tuple_size_v<Numbers>;
    header_ = at::empty({kHeaderNumbers}, at::device(device).dtype(at::kDouble));
    headers_ = at::empty({size() * kHeaderNumbers}, header_.options());
  }
}

Wait Reducer::start_checked(const std::function<Wait()>& start, const at::Tensor& sent) {
  const auto attempt = [this](const auto& call) {
    if (std::exchange(has_failed_, true)) {
      throw std::runtime_error("an earlier collective of this optimizer failed; restart the job");
    }
    call();
    has_failed_ = false;
  };
  Wait wait;
  attempt([&] { wait = start(); });
  bytes_sent_ += static_cast<std::int64_t>(sent.nbytes());
  return [attempt, wait = std::move(wait)] { attempt(wait); };
}

Wait Reducer::start_sum(const at::Tensor& flat) {
  return start_checked([&] { return start_all_reduce(group_, flat); }, flat);
}

Wait Reducer::start_sum_to(const at::Tensor& flat, int root) {
  return start_checked([&] { return start_reduce(group_, flat, root); }, flat);
}

at::Tensor Reducer::gather(const at::Tensor& flat) {
  const at::Tensor sent = flat.to(device_);
  const at::Tensor received = at::empty({size() * sent.numel()}, sent.options());
  start_checked([&] { return start_all_gather(group_, received, sent); }, sent)();
  return received.view({size(), sent.numel()});
}

void Reducer::broadcast(const at::Tensor& tensor) const {
  const at::Tensor target = with_common_dtype(tensor.detach());
  const at::Tensor own = target.to(device_);
  const at::Tensor sent = own.clone();
  group_.broadcast(sent);
  // Write only if needed: a write invalidates any forward that has saved the tensor.
  if (!sent.equal(own)) {
    target.copy_(sent);
  }
}

void Reducer::broadcast_parts(const std::vector<Part>& parts) {
  constexpr std::size_t kMostInFlight = 4;
  constexpr std::size_t kMessageBytes = kBroadcastBufferBytes / kMostInFlight;
  constexpr std::size_t kAloneBytes = kMessageBytes / 2;
  std::deque<Wait> waits;
  for (std::size_t first = 0, end = 0; first < parts.size(); first = end) {
    const Part& head = parts[first];
    std::vector<at::Tensor> members;
    // A large tensor goes alone, so that it needs no copy.
    for (std::size_t bytes = 0; end < parts.size(); ++end) {
      const auto& [tensor, root] = parts[end];
      bytes += tensor.nbytes();
      const bool goes_alone = std::max(tensor.nbytes(), head.tensor.nbytes()) >= kAloneBytes;
      if (end > first && (goes_alone || bytes > kMessageBytes || root != head.root ||
                          tensor.scalar_type() != head.tensor.scalar_type())) {
        break;
      }
      members.push_back(tensor);
    }
    if (waits.size() == kMostInFlight) {
      waits.front()();
      waits.pop_front();
    }
    waits.push_back(start_joined_broadcast(std::move(members), head.root));
  }
  for (const Wait& wait : waits) {
    wait();
  }
}

Wait Reducer::start_joined_broadcast(std::vector<at::Tensor> tensors, int root) {
  const bool is_direct = tensors.size() == 1 && tensors[0].is_contiguous();
  const bool sends = root == group_.rank();
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) {
    elements += tensor.numel();
  }
  const at::Tensor flat =
      is_direct ? tensors[0]
                : (sends ? joined(tensors, device_) : tensors[0].new_empty({elements}));
  Wait wait = start_checked([&] { return start_broadcast(group_, flat, root); }, flat);
  bytes_sent_ -= sends ? 0 : static_cast<std::int64_t>(flat.nbytes());
  if (is_direct || sends) {
    return wait;
  }
  return [wait = std::move(wait), tensors = std::move(tensors), flat] {
    wait();
    copy_from_joined(tensors, flat);
  };
}

Reducer::PendingHandshake Reducer::start_handshake(Purpose purpose, const Numbers& numbers,
                                                   unsigned flags) {
  flags_of_all_ = flags;
  if (size() == 1) {
    return [numbers] { return numbers; };
  }
  std::vector<double> own{static_cast<double>(purpose) + (kPurposesPerFlag * flags),
                          static_cast<double>(purpose == Purpose::kLoad ? 0 : cycles_) +
                              (kCyclesPerIdentity * identity_)};
  own.insert(own.end(), numbers.begin(), numbers.end());
  header_.copy_(at::from_blob(own.data(), header_.sizes(), at::kDouble));
  const auto start = [&] { return start_all_gather(group_, headers_, header_); };
  // Saving and loading must not change the counters.
  bytes_sent_ -= purpose == Purpose::kSave || purpose == Purpose::kLoad
                     ? static_cast<std::int64_t>(header_.nbytes())
                     : 0;
  return [this, wait = start_checked(start, header_)] {
    wait();
    return sum_headers();
  };
}

Reducer::Numbers Reducer::sum_headers() {
  const at::Tensor all = headers_.cpu();
  const auto* first = all.const_data_ptr<double>();
  Numbers sums{};
  for (int rank = 0; rank < size(); ++rank) {
    const double* header = first + (rank * header_.numel());
    if (purpose_in(header) != purpose_in(first) || header[1] != first[1]) {
      throw std::runtime_error(format(
          "the ranks are out of step: rank 0 is {}, and rank {} is {}{}. Give every rank the same "
          "number of batches, and make the same calls on all of them",
          describe_header(first), rank, describe_header(header),
          std::abs(header[1] - first[1]) > kCyclesPerIdentity / 2 ? " of another optimizer" : ""));
    }
    flags_of_all_ |= static_cast<unsigned>(header[0] / kPurposesPerFlag);
    std::ranges::transform(sums, std::span(header + 2, sums.size()), sums.begin(), std::plus());
  }
  return sums;
}

void Reducer::require_same(const std::string& description) {
  if (size() == 1) {
    return;
  }
  const auto not_counted = c10::make_scope_exit([this, was = bytes_sent_] { bytes_sent_ = was; });
  constexpr double kIdentities = 4093;
  static std::atomic<int> set_ups = 0;
  const double all_set_ups = handshake(Purpose::kSetUp, {static_cast<double>(++set_ups)})[0];
  identity_ = identity_ > 0 ? identity_ : 1 + std::fmod(all_set_ups, kIdentities);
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
  constexpr std::size_t kMessageBytes = std::size_t{32} << 20U;
  // By dtype: the tensors of the next message, and their size.
  std::map<c10::ScalarType, std::pair<std::vector<at::Tensor>, std::size_t>> messages;
  for (const at::Tensor& tensor : tensors) {
    auto& [members, bytes] = messages[tensor.scalar_type()];
    members.push_back(tensor);
    bytes += tensor.nbytes();
    if (bytes >= kMessageBytes) {
      sum_joined(std::exchange(members, {}), in_half);
      bytes = 0;
    }
  }
  for (const auto& [dtype, message] : messages) {
    if (const auto& [members, bytes] = message; bytes > 0) {
      sum_joined(members, in_half);
    }
  }
}

void Reducer::sum_joined(const std::vector<at::Tensor>& tensors, bool in_half) {
  at::Tensor flat = joined(tensors, device_);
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
  copy_from_joined(tensors, flat);
}

void Reducer::list_state(StateFields& fields) {
  fields.count("windows", cycles_);
  fields.count("bytes_sent", bytes_sent_);
}

}  // namespace refleet::detail
