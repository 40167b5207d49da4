// The tiling pass: replaces each op of a tile group (tile_groups.h) with a piece for each tile.
#include <algorithm>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "compile/passes/passes.h"
#include "compile/passes/tiling/row_sets.h"
#include "compile/passes/tiling/tile_groups.h"
#include "compile/passes/tiling/tile_order.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// Past these, planning would take minutes.
constexpr std::size_t kMaxPiecesPerOp = 12;
constexpr std::size_t kPiecesAlwaysAllowed = 1000;
/// Enough for a loss of 64 ops, in a program that has little else, to have the most tiles.
constexpr std::size_t kLowestLimit = 64 * kMaxTiles;
/// So few products are summed in their own 16 bits. That rounds about as much as a plain step's
/// other ops do, and saves a float32 copy of a weight's gradient.
constexpr std::size_t kMostHalfPrecisionAddends = 4;
/// Adds a product of 16-bit matrices to a float32 sum.
constexpr std::string_view kFloat32Product = "refleet::add_product_";

/// A part of a result: what one tile makes, or the sum of what several make.
struct ResultPart {
  /// Where the part lies in the whole result's storage.
  TensorMeta box;
  TensorRef ref;
};

/// A result that is held in parts.
struct PartedValue {
  TensorMeta whole;
  std::vector<ResultPart> parts;
};

/// Backward kernels may assume that what forward saved is still contiguous, as layer norm's does.
bool takes_any_strides(const Op& op) {
  return op.name().find("backward") == std::string::npos ||
         op.call().handle.hasTag(at::Tag::pointwise);
}

/// Each tiled result is also assembled whole under its old id, which is dead code if all readers
/// use the parts. So correctness rests on axes_of() alone, and the groups decide only the gain.
class Tiler {
 public:
  Tiler(Program& program, OpProfiler& profiler)
      : program_(program), profiler_(profiler), replacements_(program.values.size(), kNone) {}

  void run(const std::vector<std::optional<TiledOp>>& tiled) {
    for (std::size_t id = 0; id < tiled.size(); ++id) {
      if (tiled[id] && writes_part(program_, program_.ops[id])) {
        append_partial_write(program_.ops[id], *tiled[id]);
      } else if (tiled[id]) {
        append_tiles(program_.ops[id], *tiled[id]);
      } else {
        ops_.push_back(program_.ops[id]);
      }
    }
    program_.set_ops(std::move(ops_));
    replace_values(program_, replacements_);
    dce(program_);
  }

 private:
  TensorRef append(const Op& like, std::string_view name, const std::vector<NewArgument>& items) {
    Op op = make_op(program_, like, name, items);
    return profiler_.complete(program_, ops_.emplace_back(std::move(op)));
  }

  /// Redirects `ref` to a part that holds all its elements, if there is one. Of a packed mask, only
  /// those elements are unpacked.
  TensorRef locate(const Op& reader, TensorRef ref) {
    TensorMeta& meta = ref.meta;
    if (const Op* unpack = producer_of(program_, ref.value);
        unpack != nullptr && unpack->name() == "refleet::unpack_mask") {
      const std::int64_t first = std::exchange(meta.offset, 0);
      const auto numel =
          static_cast<std::int64_t>(meta.extent_bytes() / c10::elementSize(meta.dtype));
      ref.value = append(reader, unpack->name(), {unpack->operands[0].ref, first, numel}).value;
      return ref;
    }
    return find_in_parts(ref).value_or(ref);
  }

  [[nodiscard]] std::optional<TensorRef> find_in_parts(const TensorRef& ref) const {
    if (const auto parted = parted_.find(ref.value); parted != parted_.end()) {
      // Parts that start too late are quick to rule out.
      for (const auto& [box, held] : std::views::reverse(parted->second.parts)) {
        if (const std::optional<TensorMeta> meta = relocated(ref.meta, box, held.meta)) {
          return TensorRef{.value = held.value, .meta = *meta};
        }
      }
    }
    return std::nullopt;
  }

  Op piece_of(const Op& op, const TiledOp& tiled, int index) {
    const Box& box = tiled.tiles.at(index);
    Op piece = op;
    piece.source.tile = {.group = tiled.group, .index = index};
    resize_arguments(piece, tiled.axes, box.sizes);
    for (std::size_t place = 0; place < op.operands.size(); ++place) {
      TensorRef& ref = piece.operands[place].ref;
      ref.meta = cut(ref.meta, tiled.axes.operands[place], box);
      ref = ref.value == kNone ? ref : locate(piece, ref);
      if (!takes_any_strides(op) && is_contiguous(op.operands[place].ref.meta) &&
          !is_contiguous(ref.meta)) {
        ref = ref.value == kNone
                  ? TensorRef{.meta = contiguous_meta(ref.meta.dtype, ref.meta.sizes)}
                  : append(piece, "aten::clone", {ref, c10::MemoryFormat::Contiguous});
      }
    }
    return piece;
  }

  /// Each piece writes into the part that holds its elements, and the other parts pass on to the
  /// new version as they are. If some piece lies in no part, all write into the whole value.
  void append_partial_write(const Op& op, const TiledOp& tiled) {
    const auto [before, after] = op.writes[0];
    const TensorRef& written = op.operands[0].ref;
    const bool writes_parts = std::ranges::all_of(tiled.tiles, [&](const auto& tile) {
      return find_in_parts({before, cut(written.meta, tiled.axes.operands[0], tile.second)})
          .has_value();
    });
    if (!writes_parts) {
      parted_.erase(before);
    }
    // For the whole value or for each part, its latest version.
    std::unordered_map<ValueId, ValueId> latest;
    for (const int index : std::views::keys(tiled.tiles)) {
      Op piece = piece_of(op, tiled, index);
      const ValueId first = piece.operands[0].ref.value;
      ValueId& version = latest.try_emplace(first, first).first->second;
      for (Operand& operand : piece.operands) {
        operand.ref.value = operand.ref.value == first ? version : operand.ref.value;
      }
      version = profiler_.complete(program_, ops_.emplace_back(std::move(piece))).value;
    }
    if (!writes_parts) {
      replacements_[after] = latest.at(before);
      return;
    }
    PartedValue parted = parted_.at(before);
    for (ResultPart& part : parted.parts) {
      part.ref.value = latest.contains(part.ref.value) ? latest[part.ref.value] : part.ref.value;
    }
    append_whole(op, {.value = after, .meta = parted.whole}, parted.parts);
  }

  /// Half-precision pieces are added up in float32.
  TensorRef add_up(const Op& piece, TensorRef sum, const TensorRef& addend) {
    if (c10::isReducedFloatingType(sum.meta.dtype)) {
      sum = append(piece, "aten::_to_copy", {sum, at::kFloat});
    }
    return append(piece, "aten::add_.Tensor", {sum, addend});
  }

  /// The name of the op that adds a piece to the sum as it computes it, or "" if there is none.
  [[nodiscard]] std::string_view product_that_adds(const Op& op, const TiledOp& tiled) const {
    const TensorMeta& result = op.results[0].meta;
    if (c10::isReducedFloatingType(result.dtype)) {
      const bool is_sum =
          op.name() == "aten::mm" &&
          cut(result, tiled.axes.results[0], tiled.tiles.begin()->second).sizes == result.sizes;
      if (is_sum && tiled.tiles.size() <= kMostHalfPrecisionAddends) {
        return "aten::addmm_";
      }
      const bool adds_in_float32 =
          is_sum &&
          backend_for(program_.device).has_float32_products(program_.device, result.dtype);
      return adds_in_float32 ? kFloat32Product : "";
    }
    return op.name() == "aten::mm"    ? "aten::addmm_"
           : op.name() == "aten::bmm" ? "aten::baddbmm_"
                                      : "";
  }

  void append_tiles(const Op& op, const TiledOp& tiled) {
    std::vector<std::vector<ResultPart>> parts(op.results.size());
    const std::string_view adding_op = product_that_adds(op, tiled);
    for (const int index : std::views::keys(tiled.tiles)) {
      const auto box_of = [&](std::size_t result) {
        return cut(op.results[result].meta, tiled.axes.results[result], tiled.tiles.at(index));
      };
      // Tiles that differ only along axes which the result lacks add to the same part.
      const auto sum_so_far = [&](std::size_t result) {
        const auto part = std::ranges::find(parts[result], box_of(result), &ResultPart::box);
        return part == parts[result].end() ? nullptr : &part->ref;
      };
      Op piece = piece_of(op, tiled, index);
      if (!op.writes.empty() && !is_whole_intermediate(program_, piece.operands[0].ref)) {
        piece.operands[0].ref = append(piece, "aten::clone", {piece.operands[0].ref});
      }
      if (TensorRef* sum = sum_so_far(0); sum != nullptr && !adding_op.empty()) {
        *sum = append(piece, adding_op, {*sum, piece.operands[0].ref, piece.operands[1].ref});
        continue;
      }
      if (adding_op == kFloat32Product) {
        piece = make_op(program_, piece, "aten::mm.dtype",
                        {piece.operands[0].ref, piece.operands[1].ref, at::kFloat});
      }
      profiler_.complete(program_, piece);
      ops_.push_back(piece);
      for (std::size_t result = 0; result < parts.size(); ++result) {
        if (op.results[result].value == kNone) {
          continue;
        }
        if (TensorRef* sum = sum_so_far(result)) {
          *sum = add_up(piece, *sum, piece.results[result]);
        } else {
          parts[result].push_back({.box = box_of(result), .ref = piece.results[result]});
        }
      }
    }
    for (std::size_t result = 0; result < parts.size(); ++result) {
      if (!parts[result].empty()) {
        append_whole(op, op.results[result], parts[result]);
      }
    }
  }

  void append_whole(const Op& op, const TensorRef& whole, std::vector<ResultPart>& parts) {
    std::vector<TensorRef> refs;
    std::vector<std::int64_t> offsets;
    for (ResultPart& part : parts) {
      if (part.ref.meta.dtype != whole.meta.dtype) {
        part.ref = append(op, "aten::_to_copy", {part.ref, whole.meta.dtype});
      }
      refs.push_back(part.ref);
      offsets.push_back(part.box.offset);
    }
    parted_[whole.value] = {.whole = whole.meta, .parts = parts};
    if (parts.size() == 1 && same_layout(whole.meta, refs[0].meta) &&
        is_whole_intermediate(program_, refs[0])) {
      replacements_[whole.value] = refs[0].value;
      return;
    }
    Op assemble = make_op(
        program_, op, "refleet::assemble",
        {refs, offsets, c10::IntArrayRef(whole.meta.sizes), c10::IntArrayRef(whole.meta.strides)});
    take_over(assemble, whole);
    ops_.push_back(std::move(assemble));
  }

  Program& program_;
  OpProfiler& profiler_;
  std::vector<Op> ops_;
  std::unordered_map<ValueId, PartedValue> parted_;
  std::vector<ValueId> replacements_;
};

}  // namespace

bool tile(Program& program, OpProfiler& profiler, TileSizes sizes) {
  const std::vector<std::optional<TiledOp>> tiled = find_tiles(program, sizes);
  std::size_t pieces = 0;
  for (const std::optional<TiledOp>& op : tiled) {
    pieces += op ? op->tiles.size() : 0;
  }
  if (pieces == 0 ||
      pieces > std::max(kLowestLimit, kPiecesAlwaysAllowed + (kMaxPiecesPerOp * tiled.size()))) {
    return false;
  }
  Tiler(program, profiler).run(tiled);
  order_by_tile(program);
  return true;
}

}  // namespace refleet::detail
