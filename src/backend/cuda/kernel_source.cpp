#include "backend/cuda/kernel_source.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <string_view>

#include "backend/cuda/kernel_prelude.h"
#include "base/format.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kVectorBytes = 16;
constexpr std::int64_t kThreads = 256;
/// More would leave a thread too few registers.
constexpr std::int64_t kMaxThreadsPerRow = 512;
constexpr std::int64_t kVectorsPerThread = 2;
constexpr std::int64_t kWarp = 32;

std::int64_t bytes_of(c10::ScalarType dtype) {
  return static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::string_view type_of(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kBFloat16:
      return "bf16";
    case c10::kHalf:
      return "f16";
    case c10::kFloat:
      return "f32";
    case c10::kLong:
      return "i64";
    default:
      return "u8";
  }
}

/// How many neighbours along the last axis one thread takes at a time.
std::int64_t vector_width(const FusedExpr& expr) {
  std::int64_t narrowest = sizeof(float);
  for (const FusedExpr::Load& load : expr.loads) {
    narrowest = std::min(narrowest, load.strides.back() == 1 ? bytes_of(load.dtype) : narrowest);
  }
  for (const FusedExpr::Result& result : expr.results) {
    narrowest = std::min(narrowest, bytes_of(result.meta.dtype));
  }
  std::int64_t bounds = expr.sizes.back() | (kVectorBytes / std::max<std::int64_t>(narrowest, 2));
  for (const auto& [axis, first, end] : expr.ranges) {
    bounds |= axis + 1 == std::ssize(expr.sizes) ? first | end : 0;
  }
  // The largest power of two that divides them all.
  return bounds & -bounds;
}

/// Node n is the variable `vn`: an array of one vector's elements, or a float if they are all
/// equal. A kernel with reductions goes along its row once for each that depends on the one before,
/// and once more to store. It loads again each time, from the cache.
class KernelWriter {
 public:
  KernelWriter(const FusedExpr& expr, SourceOptions options)
      : expr_(expr),
        options_(options),
        last_(static_cast<int>(expr.sizes.size()) - 1),
        width_(vector_width(expr)),
        is_written_(expr.nodes.size()) {
    const std::size_t tensors = expr.loads.size() + expr.results.size();
    source_.launch.words.resize(tensors);
    source_.alignments.assign(tensors, 1);
    for (const FusedExpr::Node& node : expr.nodes) {
      classify(node);
    }
  }

  KernelSource run() {
    if (expr_.is_by_row()) {
      write_by_row();
    } else {
      write_by_vector();
    }
    source_.text = format(
        "constexpr int kWidth = {};\ntypedef {} Index;\n{}\nstruct Arguments {{ i64 at[{}]; }};\n"
        "extern \"C\" __global__ void __launch_bounds__({}) fused(const Arguments a) {{\n{}}}\n",
        width_, options_.has_64_bit_indices ? "unsigned long long" : "unsigned", kKernelPrelude,
        source_.launch.words.size(), expr_.is_by_row() ? kMaxThreadsPerRow : kThreads, body_);
    return std::move(source_);
  }

 private:
  struct NodeFacts {
    /// Whether the node varies along a row, and whether it does so within one vector.
    bool varies = false;
    bool is_array = false;
    /// How many passes along the row must finish before the node is known.
    int passes = 0;
  };

  void classify(const FusedExpr::Node& node) {
    const auto is_on_last = [&](int range) { return expr_.ranges[range].axis == last_; };
    NodeFacts facts;
    for (const int operand : node.operands) {
      facts.varies = facts.varies || facts_[operand].varies;
      facts.is_array = facts.is_array || facts_[operand].is_array;
      facts.passes = std::max(facts.passes, facts_[operand].passes);
    }
    if (is_reduction(node.op)) {
      facts = {.passes = facts.passes + 1};
    } else if (node.op == ScalarOp::kLoad) {
      const FusedExpr::Load& load = expr_.loads[node.index];
      facts.is_array = load.strides.back() != 0;
      facts.varies = facts.is_array || std::ranges::any_of(load.ranges, is_on_last);
    } else if (node.op == ScalarOp::kColumn) {
      facts.varies = facts.is_array = true;
    } else if (node.op == ScalarOp::kInside) {
      facts.varies = is_on_last(node.index);
    }
    facts_.push_back(facts);
  }

  void line(const std::string& text) { body_ += "  " + text + '\n'; }

  /// Adds a launch argument, and returns the expression that reads it.
  std::string word(std::int64_t value) {
    source_.launch.words.push_back(value);
    return format("(Index)a.at[{}]", source_.launch.words.size() - 1);
  }

  /// Derives from `row` the position `i<axis>` along each axis but the last.
  void write_outer_positions() {
    line("Index rest = row;");
    for (int axis = last_ - 1; axis > 0; --axis) {
      line(format("const Index i{0} = rest % {1}; rest /= {1};", axis, word(expr_.sizes[axis])));
    }
    line(last_ > 0 ? "const Index i0 = rest;" : "(void)rest;");
  }

  void write_by_vector() {
    const std::int64_t vectors = expr_.numel() / width_;
    source_.launch.threads_x = kThreads;
    source_.launch.blocks = (vectors + kThreads - 1) / kThreads;
    line("const Index vector = (Index)blockIdx.x * blockDim.x + threadIdx.x;");
    line(format("if (vector >= {}) return;", word(vectors)));
    line(format("const Index per_row = {};", word(expr_.sizes.back() / width_)));
    line(format("const Index row = {};", last_ > 0 ? "vector / per_row" : "0"));
    line(format("const Index i{} = (vector - row * per_row) * kWidth;", last_));
    write_outer_positions();
    write_stores("vector * kWidth");
  }

  void write_by_row() {
    const std::int64_t rows = expr_.numel() / expr_.sizes.back();
    const auto threads = static_cast<std::int64_t>(
        std::bit_floor<std::uint64_t>(expr_.sizes.back() / width_ / kVectorsPerThread));
    Launch& launch = source_.launch;
    launch.is_by_row = true;
    launch.threads_x = std::clamp<std::int64_t>(threads, 1, kMaxThreadsPerRow);
    launch.threads_y = launch.threads_x > kWarp ? 1 : kThreads / launch.threads_x;
    launch.blocks = (rows + launch.threads_y - 1) / launch.threads_y;
    line("const Index row = (Index)blockIdx.x * blockDim.y + threadIdx.y;");
    // A row's threads leave together, and a block with barriers has only one row.
    line(format("if (row >= {}) return;", word(rows)));
    line(format("const Index columns = {};", word(expr_.sizes.back())));
    write_outer_positions();
    for (int pass = 0; pass <= std::ranges::max(facts_, {}, &NodeFacts::passes).passes; ++pass) {
      write_reductions(pass);
      for (int id = 0; id < std::ssize(facts_); ++id) {
        if (!facts_[id].varies && facts_[id].passes == pass) {
          write_node(id);
        }
      }
    }
    open_loop();
    write_stores(format("row * columns + i{}", last_));
    close_loop();
    for (std::size_t index = 0; index < expr_.results.size(); ++index) {
      if (const auto& [node, meta, is_per_row] = expr_.results[index]; is_per_row) {
        line(format("if (threadIdx.x == 0) (({0}*)a.at[{1}])[row] = narrow<{0}>(v{2});",
                    type_of(meta.dtype), expr_.loads.size() + index, node));
      }
    }
  }

  void open_loop() {
    line(format("_Pragma(\"unroll {}\")", width_ < 4 ? 4 : kVectorsPerThread));
    line(format(
        "for (Index i{0} = threadIdx.x * kWidth; i{0} < columns; i{0} += blockDim.x * kWidth) {{",
        last_));
  }

  void close_loop() {
    line("}");
    for (std::size_t id = 0; id < facts_.size(); ++id) {
      is_written_[id] = is_written_[id] && !facts_[id].varies;
    }
  }

  void write_reductions(int pass) {
    std::vector<int> ids;
    for (int id = 0; id < std::ssize(facts_); ++id) {
      if (is_reduction(expr_.nodes[id].op) && facts_[id].passes == pass) {
        ids.push_back(id);
        line(format("float v{} = op_{}::start();", id, name_of(expr_.nodes[id].op)));
      }
    }
    if (ids.empty()) {
      return;
    }
    open_loop();
    for (const int id : ids) {
      const FusedExpr::Node& node = expr_.nodes[id];
      write_node(node.operands[0]);
      line(format("EACH v{0} = op_{1}::join(v{0}, {2});", id, name_of(node.op),
                  element(node.operands[0])));
    }
    close_loop();
    for (const int id : ids) {
      line(format("v{0} = across_row<op_{1}>(v{0});", id, name_of(expr_.nodes[id].op)));
      is_written_[id] = true;
    }
  }

  /// Stores come after every load, since a result may overwrite an input.
  void write_stores(const std::string& position) {
    for (const FusedExpr::Result& result : expr_.results) {
      write_node(result.node);
    }
    for (std::size_t index = 0; index < expr_.results.size(); ++index) {
      const auto& [node, meta, is_per_row] = expr_.results[index];
      if (is_per_row) {
        continue;
      }
      const std::size_t tensor = expr_.loads.size() + index;
      const std::string_view type = type_of(meta.dtype);
      const std::string first = format("(({}*)a.at[{}] + ({}))", type, tensor, position);
      if (options_.is_aligned) {
        source_.alignments[tensor] = std::min(width_ * bytes_of(meta.dtype), kVectorBytes);
        line(format("{{ float all[kWidth]; EACH all[k] = {}; store_vector({}, all); }}",
                    element(node), first));
      } else {
        line(format("EACH {}[k] = narrow<{}>({});", first, type, element(node)));
      }
    }
  }

  [[nodiscard]] std::string element(int id) const {
    return format("v{}{}", id, facts_[id].is_array ? "[k]" : "");
  }

  std::string inside(int index) {
    const auto& [axis, first, end] = expr_.ranges[index];
    const std::string start = word(first);
    return format("i{} - {} < {}", axis, start, word(end - first));
  }

  void write_load(int id, int index) {
    const FusedExpr::Load& load = expr_.loads[index];
    std::string condition = "true";
    source_.launch.words[index] = 0;
    for (const int range : load.ranges) {
      const auto& [axis, first, end] = expr_.ranges[range];
      source_.launch.words[index] -= first * load.strides[axis] * bytes_of(load.dtype);
      condition += " && " + inside(range);
    }
    std::string offset = load.strides.back() == 1 ? format("i{}", last_) : "0";
    bool is_vector = options_.is_aligned && load.strides.back() == 1;
    for (int axis = 0; axis < last_; ++axis) {
      if (load.strides[axis] != 0) {
        offset += format(" + i{} * {}", axis, word(load.strides[axis]));
        is_vector = is_vector && load.strides[axis] % width_ == 0;
      }
    }
    const std::string first =
        format("((const {}*)a.at[{}] + ({}))", type_of(load.dtype), index, offset);
    if (!facts_[id].is_array) {
      line(format("const float v{} = {} ? widen(*{}) : 0.f;", id, condition, first));
    } else if (is_vector) {
      source_.alignments[index] = std::min(width_ * bytes_of(load.dtype), kVectorBytes);
      line(format("float v{0}[kWidth] = {{}}; if ({1}) load_vector(v{0}, {2});", id, condition,
                  first));
    } else {
      const std::string place = load.strides.back() == 1
                                    ? "k"
                                    : format("(i{} + k) * {}", last_, word(load.strides.back()));
      line(format("float v{0}[kWidth] = {{}}; if ({1}) {{ EACH v{0}[k] = widen({2}[{3}]); }}", id,
                  condition, first, place));
    }
  }

  std::string value_of(const FusedExpr::Node& node) {
    if (node.op == ScalarOp::kConstant) {
      return format("__uint_as_float({})",
                    word(std::bit_cast<std::uint32_t>(expr_.constants[node.index])));
    }
    if (node.op == ScalarOp::kColumn) {
      return format("((float)i{} + k)", last_);
    }
    if (node.op == ScalarOp::kInside) {
      return format("({} ? 1.f : 0.f)", inside(node.index));
    }
    std::string operands;
    for (const int operand : node.operands) {
      operands += (operands.empty() ? "" : ", ") + element(operand);
    }
    const std::string value = format("op_{}({})", name_of(node.op), operands);
    return c10::isReducedFloatingType(node.dtype)
               ? format("round_{}({})", type_of(node.dtype), value)
               : value;
  }

  void write_node(int id) {
    if (is_written_[id]) {
      return;
    }
    is_written_[id] = true;
    const FusedExpr::Node& node = expr_.nodes[id];
    for (const int operand : node.operands) {
      write_node(operand);
    }
    if (node.op == ScalarOp::kLoad) {
      write_load(id, node.index);
    } else if (facts_[id].is_array) {
      line(format("float v{0}[kWidth]; EACH v{0}[k] = {1};", id, value_of(node)));
    } else {
      line(format("const float v{} = {};", id, value_of(node)));
    }
  }

  const FusedExpr& expr_;
  SourceOptions options_;
  int last_;
  std::int64_t width_;
  /// These two have an entry for each node.
  std::vector<NodeFacts> facts_;
  std::vector<bool> is_written_;
  std::string body_;
  KernelSource source_;
};

}  // namespace

bool needs_64_bit_indices(const FusedExpr& expr) {
  const auto is_far = [&](const FusedExpr::Load& load) {
    const TensorMeta whole{.sizes = expr.sizes, .strides = load.strides};
    return whole.extent_bytes() > std::numeric_limits<std::int32_t>::max();
  };
  return expr.numel() > std::numeric_limits<std::int32_t>::max() ||
         std::ranges::any_of(expr.loads, is_far);
}

KernelSource write_kernel(const FusedExpr& expr, SourceOptions options) {
  return KernelWriter(expr, options).run();
}

}  // namespace refleet::detail
