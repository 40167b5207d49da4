#include "ir/pieces.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

namespace refleet::detail {
namespace {

/// A kernel gives its result these strides, and can reuse an operand's buffer only if they match.
void set_strides_of_unit_dimensions(TensorMeta& meta) {
  std::int64_t dense_stride = 1;
  for (std::size_t index = meta.sizes.size(); index-- > 0;) {
    if (meta.sizes[index] == 1) {
      meta.strides[index] = dense_stride;
    }
    dense_stride = meta.sizes[index] * meta.strides[index];
  }
}

/// Dimensions that are one even run of elements in both of two layouts.
struct SharedDimension {
  std::int64_t size;
  std::int64_t from_stride;
  std::int64_t to_stride;
};

c10::SmallVector<SharedDimension, 5> shared_dimensions(const TensorMeta& from,
                                                       const TensorMeta& to) {
  c10::SmallVector<SharedDimension, 5> found;
  for (const int at : storage_order(from)) {
    SharedDimension next{
        .size = from.sizes[at], .from_stride = from.strides[at], .to_stride = to.strides[at]};
    if (!found.empty() && found.back().from_stride == next.size * next.from_stride &&
        found.back().to_stride == next.size * next.to_stride) {
      next.size *= found.pop_back_val().size;
    }
    found.push_back(next);
  }
  return found;
}

}  // namespace

AxisMap storage_order(const TensorMeta& meta) {
  AxisMap order;
  for (int at = 0; at < std::ssize(meta.sizes); ++at) {
    if (meta.sizes[at] > 1) {
      order.insert(std::ranges::upper_bound(order, meta.strides[at], std::greater(),
                                            [&](int other) { return meta.strides[other]; }),
                   at);
    }
  }
  return order;
}

TensorMeta cut(TensorMeta whole, const AxisMap& map, const Box& box) {
  for (std::size_t index = 0; index < map.size(); ++index) {
    if (const int axis = map[index]; axis != kNone) {
      whole.offset += box.starts[axis] * whole.strides[index];
      whole.sizes[index] = box.sizes[axis];
    }
  }
  set_strides_of_unit_dimensions(whole);
  return whole;
}

TensorMeta resized(TensorMeta meta, const AxisMap& map, const c10::DimVector& sizes) {
  std::vector<int> order(map.size());
  std::iota(order.rbegin(), order.rend(), 0);
  // A dimension of size 1 shares its stride with the next one out, and must keep doing so.
  std::ranges::stable_sort(order, {},
                           [&](int at) { return std::pair(meta.strides[at], meta.sizes[at] > 1); });
  std::int64_t stride = 1;
  for (const int at : order) {
    meta.sizes[at] = map[at] == kNone ? meta.sizes[at] : sizes[map[at]];
    if (meta.strides[at] != 0) {
      meta.strides[at] = std::exchange(stride, stride * meta.sizes[at]);
    }
  }
  meta.offset = 0;
  return meta;
}

void resize_arguments(Op& op, const Axes& axes, const c10::DimVector& sizes) {
  if (axes.size_argument == kNone) {
    return;
  }
  const c10::FunctionSchema& schema = op.call().handle.schema();
  std::vector<c10::IValue>& arguments = op.call().arguments;
  if (schema.name() == "aten::eye") {
    arguments[0] = sizes[0];
    arguments[schema.argumentIndexWithName("m").value_or(0)] = sizes.back();
    return;
  }
  const std::optional<int> strides = schema.argumentIndexWithName("stride");
  TensorMeta result{.sizes = arguments[axes.size_argument].toDimVector()};
  result.strides = strides ? arguments[*strides].toDimVector() : result.sizes;
  result = resized(result, axes.results[0], sizes);
  arguments[axes.size_argument] = c10::IntArrayRef(result.sizes);
  if (strides) {
    arguments[*strides] = c10::IntArrayRef(result.strides);
  }
}

std::optional<TensorMeta> relocated(TensorMeta view, const TensorMeta& from, const TensorMeta& to) {
  std::int64_t rest = view.offset - from.offset;
  if (rest < 0 || view.dtype != from.dtype) {
    return std::nullopt;
  }
  const auto shared = shared_dimensions(from, to);
  // Along each of those, the index of the view's last element.
  c10::DimVector last;
  view.offset = to.offset;
  for (const SharedDimension& dimension : shared) {
    last.push_back(rest / dimension.from_stride);
    rest %= dimension.from_stride;
    view.offset += last.back() * dimension.to_stride;
  }
  for (std::size_t at = 0; at < view.sizes.size(); ++at) {
    std::int64_t& stride = view.strides[at];
    if (view.sizes[at] == 1 || stride == 0) {
      continue;
    }
    const auto* along =
        std::ranges::lower_bound(shared, stride, std::greater(), &SharedDimension::from_stride);
    if (along == shared.end() || stride % along->from_stride != 0) {
      return std::nullopt;
    }
    last[along - shared.begin()] += (view.sizes[at] - 1) * (stride / along->from_stride);
    stride = stride / along->from_stride * along->to_stride;
  }
  if (rest != 0 || !std::ranges::equal(last, shared, std::less(), {}, &SharedDimension::size)) {
    return std::nullopt;
  }
  set_strides_of_unit_dimensions(view);
  return view;
}

}  // namespace refleet::detail
