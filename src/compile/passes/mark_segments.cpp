#include "compile/passes/mark_segments.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string_view>

#include "base/format.h"
#include "interop/nearest_name.h"

namespace refleet::detail {
namespace {

using Segment = std::vector<OpId>;

/// An op's name without its namespace, overload and outer underscores, as in "softmax" or "add".
std::string bare_name(std::string_view name) {
  name.remove_prefix(name.find("::") == std::string_view::npos ? 0 : name.find("::") + 2);
  name = name.substr(0, name.find('.'));
  name.remove_prefix(std::min(name.find_first_not_of('_'), name.size()));
  return std::string(name.substr(0, name.find_last_not_of('_') + 1));
}

/// Maps names from Paddle, and of composite ops, to the ops that a capture sees in their position.
const std::map<std::string, std::vector<std::string>>& aliases() {
  static const std::map<std::string, std::vector<std::string>> table{
      {"matmul", {"mm", "bmm", "addmm", "baddbmm"}},
      {"multiply", {"mul"}},
      {"subtract", {"sub"}},
      {"divide", {"div"}},
      {"softmax", {"softmax", "safe_softmax"}},
      {"conv2d", {"convolution"}},
      {"layer_norm", {"native_layer_norm"}},
      {"batch_norm", {"native_batch_norm", "cudnn_batch_norm"}},
      {"flash_attn",
       {"scaled_dot_product_flash_attention", "scaled_dot_product_flash_attention_for_cpu",
        "scaled_dot_product_efficient_attention", "scaled_dot_product_cudnn_attention"}}};
  return table;
}

bool is_named(const Op& op, const std::string& wanted) {
  const auto alias = aliases().find(wanted);
  const std::string name = bare_name(op.name());
  return alias == aliases().end() ? name == wanted : std::ranges::count(alias->second, name) > 0;
}

std::vector<std::string> chain_of(const RefinedOpsPattern& pattern, const Program& program) {
  if (pattern.main_ops.empty()) {
    throw std::invalid_argument("a pattern in refined_ops_patterns has no main_ops; name one");
  }
  std::vector<std::string> chain;
  for (const auto* part : {&pattern.pre_ops, &pattern.main_ops, &pattern.suf_ops}) {
    std::ranges::transform(*part, std::back_inserter(chain), bare_name);
  }
  std::vector<std::string> known;
  known.reserve(program.ops.size() + aliases().size());
  for (const Op& op : program.ops) {
    known.push_back(bare_name(op.name()));
  }
  for (const auto& [alias, names] : aliases()) {
    known.push_back(alias);
  }
  require_known(chain, known, "op in this step");
  return chain;
}

bool reads_from(const Program& program, const Op& reader, OpId producer) {
  return std::ranges::any_of(reader.operands, [&](const Operand& operand) {
    return operand.ref.value != kNone && program.values[operand.ref.value].producer == producer;
  });
}

/// Extends `path` from producers to consumers, depth first, until its ops have the names in
/// `chain`. The pattern's main ops must not have been excluded by an earlier match.
bool complete_match(const Program& program, const Segment& segment,
                    const std::vector<std::string>& chain, const RefinedOpsPattern& pattern,
                    Segment& path) {
  if (path.size() == chain.size()) {
    return true;
  }
  const bool is_main =
      path.size() >= pattern.pre_ops.size() && path.size() < chain.size() - pattern.suf_ops.size();
  for (const OpId id : segment) {
    const Op& op = program.ops[id];
    if ((path.empty() || reads_from(program, op, path.back())) &&
        !(is_main && op.source.excluded_from_recompute) && is_named(op, chain[path.size()])) {
      path.push_back(id);
      if (complete_match(program, segment, chain, pattern, path)) {
        return true;
      }
      path.pop_back();
    }
  }
  return false;
}

void exclude_matches(Program& program, const std::vector<Segment>& segments,
                     const RefinedOpsPattern& pattern) {
  const std::vector<std::string> chain = chain_of(pattern, program);
  for (const Segment& segment : segments) {
    for (int count = 0; pattern.num < 0 || count < pattern.num; ++count) {
      Segment path;
      if (!complete_match(program, segment, chain, pattern, path)) {
        break;
      }
      for (std::size_t main = 0; main < pattern.main_ops.size(); ++main) {
        program.ops[path[pattern.pre_ops.size() + main]].source.excluded_from_recompute = true;
      }
    }
  }
}

/// Makes a segment of the ops up to each checkpoint. Ops in a recompute() call keep their own.
void mark_checkpoints(Program& program, const std::vector<std::string>& checkpoints) {
  std::vector<std::string> known;
  std::ranges::transform(program.scope_ends, std::back_inserter(known), &ScopeEnd::name);
  require_known(checkpoints, known, "module or NameScope that the step runs");
  int id = 0;
  for (const Op& op : program.ops) {
    id = std::max(id, op.source.recompute_id + 1);
  }
  OpId next = 0;
  for (const ScopeEnd& end : program.scope_ends) {
    if (next == end.ops_before || std::ranges::count(checkpoints, end.name) == 0) {
      continue;
    }
    for (; next < end.ops_before; ++next) {
      Op& op = program.ops[next];
      op.source.recompute_id =
          op.source.recompute_id == kNone && !op.source.in_backward ? id : op.source.recompute_id;
    }
    ++id;
  }
}

/// The segments, ordered by first op. One op alone gains nothing from recomputation, and is left
/// out.
std::vector<Segment> find_segments(const Program& program) {
  std::vector<Segment> segments;
  std::map<int, std::size_t> positions;
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    if (const int mark = program.ops[id].source.recompute_id; mark != kNone) {
      const std::size_t position = positions.emplace(mark, segments.size()).first->second;
      segments.resize(std::max(segments.size(), position + 1));
      segments[position].push_back(id);
    }
  }
  std::erase_if(segments, [](const Segment& segment) { return segment.size() == 1; });
  return segments;
}

}  // namespace

void require_known(const std::vector<std::string>& names, const std::vector<std::string>& known,
                   const std::string& role) {
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0) {
      throw std::invalid_argument(
          format("recompute_configs names \"{}\", which is no {}. {}", name, role,
                 known.empty() ? "There are none."
                               : format("Did you mean \"{}\"?", nearest_name(name, known))));
    }
  }
}

std::pair<std::vector<bool>, std::string> choose_segments(
    std::size_t count, const std::vector<int>& no_recompute_segments, std::string_view subject) {
  std::vector<bool> is_recomputed(count, true);
  std::string error;
  for (const int position : no_recompute_segments) {
    if (position >= 0 && std::cmp_less(position, count)) {
      is_recomputed[position] = false;
    } else if (error.empty()) {
      error = format("no_recompute_segments has {}, but {} {} segments, counted from 0", position,
                     subject, count);
    }
  }
  return {is_recomputed, error};
}

void mark_segments(Program& program, const RecomputeConfigs& configs) {
  mark_checkpoints(program, configs.checkpoints);
  const std::vector<Segment> segments = find_segments(program);
  for (const RefinedOpsPattern& pattern : configs.refined_ops_patterns) {
    exclude_matches(program, segments, pattern);
  }
  const auto [is_recomputed, error] =
      choose_segments(segments.size(), configs.no_recompute_segments, "the step has");
  if (!error.empty()) {
    throw std::invalid_argument(error);
  }
  for (std::size_t position = 0; position < segments.size(); ++position) {
    if (!is_recomputed[position]) {
      for (const OpId id : segments[position]) {
        program.ops[id].source.recompute_id = kNone;
      }
    }
  }
}

}  // namespace refleet::detail
