// The background thread that makes a process's MPI calls, so that collectives are asynchronous.
#pragma once

#include <c10/core/thread_pool.h>

#include <atomic>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <optional>

namespace refleet::detail {

/// Runs tasks in the order in which they were submitted. Once one has thrown, the ranks are out of
/// step, so every later task fails with the same error, and does not run.
class Worker {
 public:
  using Task = std::function<void()>;

  /// Without a thread, submit() runs the task itself.
  explicit Worker(bool has_thread);

  [[nodiscard]] std::shared_future<void> submit(Task task);

  /// Gives the running task a moment to notice `is_stopped()`, and runs no more.
  void stop();
  [[nodiscard]] bool is_stopped() const { return is_stopped_; }

 private:
  void run(Task task);

  std::optional<c10::ThreadPool> thread_;
  std::atomic<bool> is_stopped_ = false;
  std::timed_mutex running_;
  std::exception_ptr failure_;
  /// MPI cannot cancel a collective, so the memory of one that failed must stay.
  Task failed_task_;
};

}  // namespace refleet::detail
