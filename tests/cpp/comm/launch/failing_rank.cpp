// One rank of the jobs that launch_test.cpp starts. The argument says what rank 1 does wrong.
#include <ATen/ops/ones.h>
#include <refleet/group.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "comm/collectives.h"

namespace {

int run(std::string_view fault) {
  const char* rank = std::getenv("PMI_RANK");
  const bool is_faulty = rank != nullptr && std::string_view(rank) == "1";
  if (is_faulty && fault == "never_arrives") {
    std::raise(SIGSTOP);
  }
  const refleet::Group world = refleet::init();
  const at::Tensor ones = at::ones({100'000});
  world.all_reduce(ones);
  std::cerr << "joined " << world.size() << '\n';
  if (is_faulty) {
    if (fault == "leaves_early") {
      return EXIT_SUCCESS;
    }
    std::raise(fault == "is_killed" ? SIGKILL : SIGSTOP);
  }
  if (world.size() == 1 || fault == "stops_at_the_end") {
    return EXIT_SUCCESS;
  }
  const refleet::detail::Wait wait = refleet::detail::start_all_reduce(world, ones);
  std::cerr << "started without rank 1\n";
  if (fault == "stops_while_rank_0_fails") {
    return EXIT_FAILURE;
  }
  try {
    wait();
  } catch (const std::runtime_error& error) {
    std::cerr << error.what() << '\n';
  }
  world.broadcast(at::ones({1}));
  return EXIT_SUCCESS;
}

}  // namespace

int main(int count, char** arguments) {
  try {
    return run(count > 1 ? arguments[1] : "");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
