#include "compile/passes/tiling/replacement.h"

#include <optional>
#include <utility>

namespace refleet::detail {
namespace {

constexpr std::int64_t kLayoutSampleBytes = 64 << 10;

}  // namespace

Replacement::Replacement(Program& program, const Op& replaced, std::vector<Op>& ops)
    : program_(program),
      replaced_(replaced),
      ops_(ops),
      device_(program.values[replaced.made[0]].device) {}

TensorRef Replacement::append(const TensorMeta& result, Op op) {
  return add_result(program_, ops_.emplace_back(std::move(op)), result, device_);
}

TensorRef Replacement::append(OpProfiler& profiler, Op op) {
  const std::optional<OpSample> sample = OpSample::of(op, kLayoutSampleBytes);
  const OpProfile profile = sample ? profiler.profile(*sample) : profiler.profile(op);
  op.cost = {.seconds = profile.seconds, .is_estimated = true};
  return append(profile.results[0].meta, std::move(op));
}

TensorRef Replacement::allocate(const TensorMeta& meta, bool has_zeros) {
  const c10::IntArrayRef sizes = meta.sizes;
  if (has_zeros && is_contiguous(meta)) {
    return append(meta, "aten::zeros", {sizes, meta.dtype, c10::kStrided, device_});
  }
  const TensorRef empty =
      append(meta, "aten::empty_strided",
             {sizes, c10::IntArrayRef(meta.strides), meta.dtype, c10::kStrided, device_});
  return has_zeros ? TensorRef{.value = write("aten::zero_", empty, {}), .meta = meta} : empty;
}

ValueId Replacement::write(std::string_view name, const TensorRef& part, const TensorRef& source) {
  Op& op =
      ops_.emplace_back(source.value == kNone ? call(name, {part}) : call(name, {part, source}));
  const auto after = static_cast<ValueId>(program_.values.size());
  const Value before = program_.values[part.value];
  program_.values.push_back(before);
  op.made = {after};
  op.results = {{.value = after, .meta = part.meta}};
  op.writes = {{.before = part.value, .after = after}};
  return after;
}

void Replacement::rename(const TensorRef& existing) {
  Op& op = ops_.back();
  op.made[0] = op.results[0].value = existing.value;
  for (Write& write : op.writes) {
    write.after = existing.value;
  }
}

TensorRef Replacement::finish(const TensorRef& existing) {
  TensorRef latest = ops_.back().results[0];
  TensorMeta cast = latest.meta;
  cast.dtype = existing.meta.dtype;
  if (same_layout(latest.meta, existing.meta)) {
    latest = existing;
  } else if (same_layout(cast, existing.meta)) {
    append(cast, "aten::_to_copy", {latest, cast.dtype});
  } else {
    write("aten::copy_", allocate(existing.meta, /*has_zeros=*/false), latest);
  }
  rename(existing);
  return latest;
}

}  // namespace refleet::detail
