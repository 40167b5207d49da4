// Queues of work that run only when someone waits for them, and the clock that they follow.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>

namespace refleet::simulated {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only a negative index throws
inline const c10::Device kDevice(c10::kPrivateUse1, 0);

/// A point in a stream, as an event records it.
struct Mark {
  c10::StreamId stream = 0;
  std::int64_t position = 0;
  std::chrono::nanoseconds time{};
};

/// Guards all of the device's state.
std::unique_lock<std::recursive_mutex> lock_device();

/// The calling thread's current stream.
c10::StreamId& current_stream();
c10::StreamId new_stream();

void enqueue(c10::StreamId stream, std::chrono::nanoseconds duration, std::function<void()> work);
/// For the allocator: runs `work` at once if the stream is idle, and takes no time.
void run_in_order(c10::StreamId stream, std::function<void()> work);

Mark end_of(c10::StreamId stream);
bool is_reached(const Mark& mark);
/// Later work on `stream` comes after the mark.
void block(c10::StreamId stream, const Mark& mark);

/// Runs the work up to the mark and what that waits for, and no other. Rethrows its errors.
void advance_to(const Mark& mark);
/// Like advance_to(), but counted as a wait of the host.
void wait_for(const Mark& mark);
void wait_for_all_streams();

/// Calls `action` without this thread's dispatch modes, op callbacks, autocast and autograd.
void run_unobserved(const std::function<void()>& action);

}  // namespace refleet::simulated
