// The parts of a group's interface that depend on whether MPI was built in.
#include <refleet/group.h>

#include <stdexcept>

#include "base/format.h"
#include "comm/launch.h"
#include "comm/timeout.h"

#ifdef REFLEET_WITH_MPI
#include "comm/mpi/backend.h"
#include "comm/mpi/job.h"
#endif

namespace refleet {
namespace {

Group join([[maybe_unused]] detail::Seconds timeout) {
  const detail::Launch launch = detail::read_launch();
#ifdef REFLEET_WITH_MPI
  const auto backend = detail::join_mpi_job(launch.offers_mpi, timeout);
  Group world = backend ? Group(backend) : Group();
#else
  if (launch.offers_mpi || launch.size > 1) {
    throw std::runtime_error(
        "a launcher started this process, but refleet was built without MPI. Build it with "
        "REFLEET_WITH_MPI=ON, or make a Group from a backend of your own.");
  }
  Group world;
#endif
  if (world.size() == 1) {
    detail::require_alone(launch);
  }
  return world;
}

}  // namespace

Group init(const InitOptions& options) {
  const detail::Seconds timeout = detail::choose_timeout(options.timeout);
  static const detail::Seconds first_timeout = timeout;
  static const Group world = join(first_timeout);
  if (options.timeout && timeout != first_timeout && world.size() > 1) {
    throw std::invalid_argument(format(
        "the job has already been joined, with a timeout of {:g} s. Give yours to the first call "
        "of init(), before anything else needs the group.",
        first_timeout.count()));
  }
  return world;
}

Group Group::split(int color) const {
  if (color < 0) {
    throw std::invalid_argument("a group's color must not be negative");
  }
  if (size_ == 1) {
    return *this;
  }
#ifdef REFLEET_WITH_MPI
  if (const auto part = detail::split_mpi_backend(*backend_, color)) {
    return Group(part);
  }
#endif
  throw std::invalid_argument(
      "only a group from init() can be split; make a smaller backend, and a Group from that");
}

}  // namespace refleet
