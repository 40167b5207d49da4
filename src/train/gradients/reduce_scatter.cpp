#include "train/gradients/reduce_scatter.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "interop/dispatch/op_mode.h"

namespace refleet::detail {
namespace {

/// A small model gets smaller messages than a bucket, so that they still overlap with backward.
constexpr std::int64_t kLeastMessages = 16;
constexpr std::int64_t kUsefulMessageBytes = 256 << 10;
/// Every element's size divides this.
constexpr std::int64_t kMessageUnitBytes = 256;

/// The elements in the order of their memory.
at::Tensor flat_memory(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1});
}

/// A weight with gaps has its gradient sent row by row.
bool has_layout_of(const at::Tensor& gradient, const at::Tensor& parameter) {
  return parameter.is_contiguous() || !parameter.is_non_overlapping_and_dense()
             ? gradient.is_contiguous()
             : gradient.strides() == parameter.strides();
}

at::Tensor empty_in_layout_of(const at::Tensor& tensor, c10::ScalarType dtype) {
  return at::empty_like(tensor, at::dtype(dtype),
                        tensor.is_non_overlapping_and_dense() ? at::MemoryFormat::Preserve
                                                              : at::MemoryFormat::Contiguous);
}

}  // namespace

ReduceScatter::ReduceScatter(const Weights& weights, Reducer& reducer,
                             const AccumulatorSettings& settings,
                             std::shared_ptr<const ShardRanks> ranks,
                             const std::vector<int>& model_order)
    : weights_(weights),
      reducer_(reducer),
      settings_(settings),
      ranks_(std::move(ranks)),
      order_(weights.indices()),
      turns_(order_.size()),
      parts_(order_.size()) {
  // Backward reaches the model's last weights first. But a block may list its norms after layers
  // that come later, so the vectors, which are small, wait for the end.
  std::vector<int> places(order_.size());
  for (int place = 0; const int weight : model_order) {
    if (weight != Weights::kAbsent) {
      places[weight] = ++place;
    }
  }
  std::ranges::stable_sort(order_, {}, [&](int weight) {
    const bool is_vector = weights.all()[weight].sizes.size() <= 1;
    return std::tuple(is_vector, is_vector ? weights.owners().owner_of(weight) : 0,
                      -places[weight]);
  });
  std::int64_t total = 0;
  for (int turn = 0; const int weight : order_) {
    turns_[weight] = turn++;
    total += weights.all()[weight].parameter.numel() *
             static_cast<std::int64_t>(c10::elementSize(sum_dtype(weight)));
  }
  const std::int64_t bucket = settings.bucket_sizes.bytes > 0 ? settings.bucket_sizes.bytes : total;
  const std::int64_t bytes =
      std::min({bucket, total, std::max(total / kLeastMessages, kUsefulMessageBytes)});
  message_bytes_ = std::max<std::int64_t>(bytes / kMessageUnitBytes, 1) * kMessageUnitBytes;
}

c10::ScalarType ReduceScatter::sum_dtype(int weight) const {
  return sum_dtype_of(weights_.all()[weight], settings_.merges);
}

Accumulator::Footprint ReduceScatter::footprint(int weight) const {
  const std::int64_t bytes = weights_.own_values(weight).numel() *
                             static_cast<std::int64_t>(c10::elementSize(sum_dtype(weight)));
  return {.bytes = bytes + (weight == 0 ? std::ssize(messages_) * message_bytes_ : 0),
          .is_allocated = parts_[weight].defined()};
}

void ReduceScatter::allocate() {
  for (Message& message : messages_) {
    if (!message.bytes.defined() && !parts_.empty()) {
      message.bytes =
          at::empty({message_bytes_}, at::dtype(at::kByte).device(weights_.all().front().device));
    }
  }
  for (const int weight : order_) {
    if (!parts_[weight].defined()) {
      parts_[weight] = new_part(weight);
    }
  }
}

at::Tensor ReduceScatter::new_part(int weight) const {
  return empty_in_layout_of(weights_.own_values(weight), sum_dtype(weight));
}

at::Tensor ReduceScatter::unused_part(int weight) {
  at::Tensor& part = parts_[weight];
  if (!part.defined() || part.storage().use_count() > 1) {
    part = new_part(weight);
  }
  return part.variable_data();
}

at::Tensor ReduceScatter::sharded(int weight, at::Tensor part) const {
  return make_sharded_gradient(weights_.all()[weight].sizes, std::move(part), ranks_);
}

void ReduceScatter::open(const std::vector<at::Tensor>& sums, double factor) {
  const KernelScope kernels;
  allocate();
  targets_.clear();
  adds_.clear();
  for (int weight = 0; const at::Tensor& sum : sums) {
    targets_.push_back(sum.defined() ? gradient_part(sum).own : unused_part(weight));
    adds_.push_back(sum.defined());
    ++weight;
  }
  held_.assign(order_.size(), {});
  flags_.assign(order_.size(), 0);
  for (const int weight : order_) {
    flags_[weight] = adds_[weight] ? kUsed : 0;
  }
  factor_ = factor;
  next_turn_ = 0;
  is_open_ = true;
}

void ReduceScatter::add(int weight, const at::Tensor& gradient) {
  // Skip rather than multiply, since a mean loss over no tokens has NaN gradients.
  if (factor_ == 0) {
    return;
  }
  const KernelScope kernels;
  const at::Tensor& parameter = weights_.all()[weight].parameter;
  streams_.join(parameter.device());
  flags_[weight] |= turns_[weight] < next_turn_ ? kUsed | kLate : kUsed;
  at::Tensor dense = gradient.layout() == c10::kStrided ? gradient : gradient.to_dense();
  at::Tensor& held = held_[weight];
  if (held.defined()) {
    // A program may still read the first piece.
    held = held.storage().use_count() == 1 && held.use_count() == 1 ? held : held.clone();
    held.add_(dense);
  } else if (has_layout_of(dense, parameter)) {
    held = std::move(dense);
  } else {
    held = empty_in_layout_of(parameter.variable_data(), dense.scalar_type()).copy_(dense);
  }
}

void ReduceScatter::send_through(int turn) {
  const KernelScope kernels;
  while (next_turn_ <= turn) {
    send(order_[next_turn_++]);
  }
}

void ReduceScatter::send(int weight) {
  const Weight& own = weights_.all()[weight];
  const Owners& owners = weights_.owners();
  streams_.join(own.device);
  const at::Tensor gradient = std::move(held_[weight]);
  const c10::ScalarType dtype =
      settings_.sends_half && sum_dtype(weight) == at::kFloat ? at::kHalf : sum_dtype(weight);
  const int parts = owners.is_cut(weight) ? owners.degree() : 1;
  std::int64_t sent = 0;
  for (int part = 0; part < parts; ++part) {
    const int shard = owners.is_cut(weight) ? part : owners.owner_of(weight);
    const std::int64_t first = sent;
    const std::int64_t end = first + owners.part_of(own.parameter, weight, shard).numel();
    while (sent < end) {
      Message& message = message_for(dtype);
      const std::int64_t used = message.pieces.empty()
                                    ? 0
                                    : message.pieces.back().in_buffer + message.pieces.back().count;
      const std::int64_t count = std::min(end - sent, message.flat.numel() - used);
      at::Tensor place = message.flat.narrow(0, used, count);
      gradient.defined()
          ? assign_times(place, flat_memory(gradient).narrow(0, sent, count), factor_)
          : void(place.zero_());
      message.pieces.push_back({.weight = weight,
                                .shard = shard,
                                .in_part = sent - first,
                                .in_buffer = used,
                                .count = count});
      sent += count;
      if (used + count == message.flat.numel()) {
        switch_messages();
      }
    }
  }
  // The gradient may have been made on another stream, which is about to use its memory again.
  streams_.lead(own.device);
}

ReduceScatter::Message& ReduceScatter::message_for(c10::ScalarType dtype) {
  if (!messages_[0].pieces.empty() && messages_[0].flat.scalar_type() != dtype) {
    switch_messages();
  }
  if (messages_[0].pieces.empty()) {
    messages_[0].flat = messages_[0].bytes.view(dtype);
  }
  return messages_[0];
}

void ReduceScatter::switch_messages() {
  // A shard that several ranks hold needs its sum on all of them.
  const bool has_replicas = reducer_.size() > ranks_->degree;
  const std::vector<Piece>& pieces = messages_[0].pieces;
  for (auto first = pieces.begin(); first != pieces.end();) {
    const auto end = std::find_if(first, pieces.end(), [&](const Piece& piece) {
      return !has_replicas && piece.shard != first->shard;
    });
    const at::Tensor run =
        messages_[0].flat.slice(0, first->in_buffer, end[-1].in_buffer + end[-1].count);
    messages_[0].waits.push_back(has_replicas ? reducer_.start_sum(run)
                                              : reducer_.start_sum_to(run, first->shard));
    first = end;
  }
  std::swap(messages_[0], messages_[1]);
  const std::vector<Piece> arrived = std::exchange(messages_[0].pieces, {});
  for (const Wait& wait : std::exchange(messages_[0].waits, {})) {
    wait();
  }
  for (const Piece& piece : arrived) {
    if (piece.shard == weights_.owners().own_shard()) {
      const at::Tensor sum = messages_[0].flat.narrow(0, piece.in_buffer, piece.count);
      const at::Tensor target =
          flat_memory(targets_[piece.weight]).narrow(0, piece.in_part, piece.count);
      adds_[piece.weight] ? target.add_(sum) : target.copy_(sum);
    }
  }
}

void ReduceScatter::drain() {
  switch_messages();
  switch_messages();
}

void ReduceScatter::close() {
  is_open_ = false;
  held_.clear();
  targets_.clear();
}

std::vector<at::Tensor> ReduceScatter::finish(bool failed) {
  const KernelScope kernels;
  const auto at_exit = c10::make_scope_exit([this] { close(); });
  if (failed) {
    std::ranges::fill(held_, at::Tensor());
  }
  send_through(static_cast<int>(order_.size()) - 1);
  drain();
  flags_.push_back(failed ? kFailed : 0);
  const std::vector<std::uint8_t> flags = unite_flags(reducer_, flags_);
  adds_.assign(order_.size(), true);
  for (const int weight : order_) {
    if ((flags[weight] & kLate) != 0) {
      send(weight);
    }
  }
  drain();
  std::vector<at::Tensor> sums;
  sums.reserve(order_.size());
  for (int weight = 0; weight < std::ssize(order_); ++weight) {
    sums.push_back((flags[weight] & kUsed) != 0 ? sharded(weight, targets_[weight]) : at::Tensor());
  }
  return sums;
}

}  // namespace refleet::detail
