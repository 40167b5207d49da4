// Writes a fused expression as CUDA C++.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/fused_expr.h"

namespace refleet::detail {

/// One launch of `extern "C" fused(Arguments)`, whose one parameter is an array of 64-bit words.
struct Launch {
  /// The addresses of the inputs and the results, then sizes, strides, ranges and constants.
  std::vector<std::int64_t> words;
  unsigned blocks = 1;
  unsigned threads_x = 1;
  unsigned threads_y = 1;
  /// The threads along x share one row, however many they are.
  bool is_by_row = false;
};

struct KernelSource {
  /// It holds no size and no constant, so one compilation serves every shape.
  std::string text;
  /// Each address is still to be added to its word.
  Launch launch;
  /// By input, then by result: the alignment that the kernel needs, in bytes.
  std::vector<std::int64_t> alignments;
};

struct SourceOptions {
  /// False reads and writes single elements, so that any address will do.
  bool is_aligned = true;
  bool has_64_bit_indices = false;
};

bool needs_64_bit_indices(const FusedExpr& expr);

KernelSource write_kernel(const FusedExpr& expr, SourceOptions options);

}  // namespace refleet::detail
