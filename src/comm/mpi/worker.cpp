#include "comm/mpi/worker.h"

#include <chrono>
#include <stdexcept>
#include <thread>
#include <utility>

namespace refleet::detail {

Worker& Worker::make(bool has_thread) {
  auto* worker = new Worker(has_thread);
  if (has_thread) {
    std::thread(&Worker::serve, worker).detach();
  }
  return *worker;
}

std::shared_future<void> Worker::submit(Task task) {
  Entry entry{.task = std::move(task), .done = {}};
  std::shared_future<void> done = entry.done.get_future();
  if (!has_thread_) {
    run(std::move(entry));
    return done;
  }
  {
    const std::scoped_lock lock(queue_mutex_);
    queue_.push_back(std::move(entry));
  }
  submitted_.notify_one();
  return done;
}

void Worker::stop() {
  is_stopped_ = true;
  const std::unique_lock idle(running_, std::chrono::seconds(1));
}

void Worker::serve() {
  while (true) {
    std::unique_lock lock(queue_mutex_);
    submitted_.wait(lock, [this] { return !queue_.empty(); });
    Entry entry = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    run(std::move(entry));
  }
}

void Worker::run(Entry entry) {
  const std::scoped_lock lock(running_);
  if (!failure_) {
    try {
      if (is_stopped_) {
        throw std::runtime_error("this process is exiting");
      }
      entry.task();
    } catch (...) {
      failure_ = std::current_exception();
      failed_task_ = std::move(entry.task);
    }
  }
  // Whoever waits may count on the task's tensors being released by the time it wakes.
  entry.task = nullptr;
  if (failure_) {
    entry.done.set_exception(failure_);
  } else {
    entry.done.set_value();
  }
}

}  // namespace refleet::detail
