#include "simulated/streams.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <deque>
#include <future>
#include <memory>
#include <utility>

#include "simulated/counts.h"

namespace refleet::simulated {
namespace {

/// As in torch's pool for CUDA, new streams come round again.
constexpr c10::StreamId kSideStreams = 32;

struct Queue {
  std::deque<std::function<void()>> pending;
  std::int64_t started = 0;
  std::chrono::nanoseconds end{};
};

struct Streams {
  std::recursive_mutex mutex;
  std::array<Queue, kSideStreams + 1> queues;
  c10::StreamId made = 0;
  /// The host takes no time, except when it waits.
  std::chrono::nanoseconds host_time{};
};

/// Never destroyed, since tensors outlive other statics.
Streams& streams() {
  static auto& all = *std::make_unique<Streams>().release();
  return all;
}

void run_up_to(const Mark& mark) {
  Queue& queue = streams().queues.at(mark.stream);
  while (queue.started < mark.position) {
    const std::function<void()> work = std::move(queue.pending.front());
    queue.pending.pop_front();
    ++queue.started;
    work();
  }
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_device() {
  return std::unique_lock(streams().mutex);
}

c10::StreamId& current_stream() {
  thread_local c10::StreamId stream = 0;
  return stream;
}

c10::StreamId new_stream() {
  const auto lock = lock_device();
  return 1 + (streams().made++ % kSideStreams);
}

void enqueue(c10::StreamId stream, std::chrono::nanoseconds duration, std::function<void()> work) {
  const auto lock = lock_device();
  Queue& queue = streams().queues.at(stream);
  queue.end = end_of(stream).time + duration;
  queue.pending.push_back(std::move(work));
}

void run_in_order(c10::StreamId stream, std::function<void()> work) {
  const auto lock = lock_device();
  if (is_reached(end_of(stream))) {
    work();
  } else {
    enqueue(stream, {}, std::move(work));
  }
}

Mark end_of(c10::StreamId stream) {
  const auto lock = lock_device();
  const Queue& queue = streams().queues.at(stream);
  return {.stream = stream,
          .position = queue.started + std::ssize(queue.pending),
          .time = std::max(queue.end, streams().host_time)};
}

bool is_reached(const Mark& mark) {
  const auto lock = lock_device();
  return streams().queues.at(mark.stream).started >= mark.position;
}

void block(c10::StreamId stream, const Mark& mark) {
  const auto lock = lock_device();
  Queue& queue = streams().queues.at(stream);
  queue.end = std::max(queue.end, mark.time);
  if (stream != mark.stream && !is_reached(mark)) {
    queue.pending.emplace_back([mark] { run_up_to(mark); });
  }
}

void advance_to(const Mark& mark) {
  const auto lock = lock_device();
  if (is_reached(mark)) {
    return;
  }
  try {
    run_unobserved([&] { run_up_to(mark); });
  } catch (...) {
    ++counts.faults;
    throw;
  }
}

void wait_for(const Mark& mark) {
  const auto lock = lock_device();
  ++counts.waits;
  streams().host_time = std::max(streams().host_time, mark.time);
  advance_to(mark);
}

void wait_for_all_streams() {
  const auto lock = lock_device();
  ++counts.waits;
  for (c10::StreamId stream = 0; stream <= kSideStreams; ++stream) {
    streams().host_time = end_of(stream).time;
    advance_to(end_of(stream));
  }
}

void run_unobserved(const std::function<void()>& action) {
  static const auto& of_new_thread = *std::async(std::launch::async, [] {
                                        const c10::NoGradGuard no_grad;
                                        return std::make_unique<at::ThreadLocalState>().release();
                                      }).get();
  const at::ThreadLocalStateGuard guard(of_new_thread);
  action();
}

}  // namespace refleet::simulated
