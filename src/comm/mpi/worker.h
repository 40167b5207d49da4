// The thread that makes a process's MPI calls.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>

namespace refleet::detail {

/// Runs tasks in the order in which they were submitted. Once one has thrown, the ranks are out of
/// step, so every later task fails with the same error, and does not run.
class Worker {
 public:
  using Task = std::function<void()>;

  /// Never destroyed, so that exit has no thread to join. Without a thread, `submit` runs the task.
  static Worker& make(bool has_thread);

  [[nodiscard]] std::shared_future<void> submit(Task task);

  /// Gives the running task a moment to notice `is_stopped()`, and runs no more.
  void stop();
  [[nodiscard]] bool is_stopped() const { return is_stopped_; }

 private:
  struct Entry {
    Task task;
    std::promise<void> done;
  };

  explicit Worker(bool has_thread) : has_thread_(has_thread) {}
  [[noreturn]] void serve();
  void run(Entry entry);

  const bool has_thread_;
  std::atomic<bool> is_stopped_ = false;

  std::mutex queue_mutex_;
  std::condition_variable submitted_;
  std::deque<Entry> queue_;

  std::timed_mutex running_;
  std::exception_ptr failure_;
  /// MPI cannot cancel a collective, so the memory of one that failed must stay.
  Task failed_task_;
};

}  // namespace refleet::detail
