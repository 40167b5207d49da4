#include "comm/mpi/worker.h"

#include <chrono>
#include <memory>
#include <stdexcept>
#include <utility>

namespace refleet::detail {

Worker::Worker(bool has_thread) {
  if (has_thread) {
    thread_.emplace(/*pool_size=*/1);
  }
}

std::shared_future<void> Worker::submit(Task task) {
  // run() takes the task over, so that its tensors are released before a waiting thread wakes.
  const auto job = std::make_shared<std::packaged_task<void()>>(
      [this, task = std::move(task)]() mutable { run(std::exchange(task, nullptr)); });
  std::shared_future<void> done = job->get_future();
  if (thread_) {
    thread_->run([job] { (*job)(); });
  } else {
    (*job)();
  }
  return done;
}

void Worker::stop() {
  is_stopped_ = true;
  const std::unique_lock idle(running_, std::chrono::seconds(1));
}

void Worker::run(Task task) {
  const std::scoped_lock lock(running_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  try {
    if (is_stopped_) {
      throw std::runtime_error("this process is exiting");
    }
    task();
    task = nullptr;  // under the lock, so that stop() also waits for its tensors to be freed
  } catch (...) {
    failure_ = std::current_exception();
    failed_task_ = std::move(task);
    throw;
  }
}

}  // namespace refleet::detail
