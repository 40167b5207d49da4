#pragma once

#include <string>

namespace refleet::cli {

struct PlanOptions {
  std::string graph;
  std::string budget = "100%";
  bool json = false;
};

/// `refleet plan`
void plan(const PlanOptions& options);

}  // namespace refleet::cli
