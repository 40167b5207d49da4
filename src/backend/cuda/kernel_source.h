// Writes a fused expression as the CUDA C++ source of one kernel, and works out how to launch it.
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
  /// The source holds no size and no constant, so one compilation serves every shape.
  std::string text;
  /// The caller still has to add each tensor's address to its word.
  Launch launch;
  /// The alignment in bytes that the kernel needs of each input, then of each result.
  std::vector<std::int64_t> alignments;
};

struct SourceOptions {
  /// If false, the kernel reads and writes single elements, so that any address will do.
  bool is_aligned = true;
  bool has_64_bit_indices = false;
};

bool needs_64_bit_indices(const FusedExpr& expr);

KernelSource write_kernel(const FusedExpr& expr, SourceOptions options);

}  // namespace refleet::detail
