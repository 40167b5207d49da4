#include "compile/schedule/all_reduces.h"

#include <algorithm>
#include <unordered_map>

namespace refleet::detail {

void add_all_reduces(Schedule& schedule, const std::vector<ReducedBucket>& buckets) {
  if (schedule.empty()) {
    return;
  }
  std::size_t place = schedule.size() - 1;
  std::unordered_map<int, std::size_t> last_gradient;
  for (std::size_t step = 0; step < schedule.size(); ++step) {
    if (schedule[step].weight != kNone) {
      last_gradient[schedule[step].weight] = step;
      place = std::min(place, step);
    }
  }
  for (int number = 0; const ReducedBucket& bucket : buckets) {
    for (const int weight : bucket.weights) {
      place = std::max(place, last_gradient[weight]);
    }
    schedule[place].collectives.push_back({.bucket = number++, .text = bucket.text});
  }
}

}  // namespace refleet::detail
