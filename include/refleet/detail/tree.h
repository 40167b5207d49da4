// Pytrees for C++: walks tensors and plain values in nested containers. Not a public interface.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <optional>
#include <ranges>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace refleet::detail {

template <typename T>
concept TupleLike = requires { typename std::tuple_size<T>::type; };

template <typename T>
concept OptionalLike = std::same_as<T, std::optional<typename T::value_type>>;

/// A torch::data::Example, as data loaders return. Some have no target.
template <typename T>
concept ExampleLike = requires(T example) {
  typename T::DataType;
  example.data;
};

template <typename T>
concept TextLike = std::convertible_to<const T&, std::string_view>;

/// Calls `visit` with each leaf, and with each container's size before its items.
template <typename T, typename Visit>
void visit_leaves(T& node, const Visit& visit) {
  using Plain = std::remove_cv_t<T>;
  if constexpr (OptionalLike<Plain>) {
    visit(node.has_value());
    if (node) {
      visit_leaves(*node, visit);
    }
  } else if constexpr (std::ranges::sized_range<Plain> && !TextLike<Plain>) {
    visit(std::ranges::size(node));
    for (auto&& item : node) {
      visit_leaves(item, visit);
    }
  } else if constexpr (TupleLike<Plain>) {
    std::apply([&](auto&... items) { (visit_leaves(items, visit), ...); }, node);
  } else if constexpr (ExampleLike<Plain>) {
    visit_leaves(node.data, visit);
    if constexpr (requires { node.target; }) {
      visit_leaves(node.target, visit);
    }
  } else {
    visit(node);
  }
}

/// Calls `visit` with each defined tensor.
template <typename T, typename Visit>
void visit_tensors(T& tree, const Visit& visit) {
  visit_leaves(tree, [&](auto&& leaf) {
    if constexpr (std::same_as<std::remove_cvref_t<decltype(leaf)>, at::Tensor>) {
      if (leaf.defined()) {
        visit(leaf);
      }
    }
  });
}

/// Whether a copy of a T has tensors of its own. Those of a span or a std::tie are the caller's.
template <typename T>
inline constexpr bool kOwnsItems = !std::ranges::borrowed_range<T> || TextLike<T>;
template <typename... Items>
inline constexpr bool kOwnsItems<std::tuple<Items...>> =
    ((!std::is_reference_v<Items> && kOwnsItems<Items>) && ...);

/// Moves the tensors out of the tree, and leaves placeholders for put_tensors() to replace.
template <typename T>
std::vector<at::Tensor> take_tensors(T& tree) {
  static_assert(kOwnsItems<T>, "pass and return tensors by value: in a vector or std::make_tuple");
  static const at::Tensor mark = at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>(), c10::kCPU);
  std::vector<at::Tensor> tensors;
  visit_tensors(tree, [&](at::Tensor& tensor) { tensors.push_back(std::exchange(tensor, mark)); });
  return tensors;
}

template <typename T>
void put_tensors(T& tree, const std::vector<at::Tensor>& tensors) {
  static_assert(kOwnsItems<T>, "pass and return tensors by value: in a vector or std::make_tuple");
  std::size_t next = 0;
  visit_tensors(tree, [&](at::Tensor& tensor) { tensor = tensors[next++]; });
}

/// Describes a tree's structure and plain values as text, for use in a cache key.
template <typename T>
std::string describe_tree(const T& tree) {
  std::ostringstream text;
  text << std::hexfloat;
  visit_leaves(tree, [&]<typename Leaf>(const Leaf& leaf) {
    if constexpr (std::same_as<Leaf, at::Tensor>) {
      text << leaf.defined();
    } else if constexpr (TextLike<Leaf>) {
      text << std::string_view(leaf).size() << ':' << std::string_view(leaf);
    } else if constexpr (std::is_enum_v<Leaf>) {
      text << static_cast<std::int64_t>(leaf);
    } else if constexpr (std::same_as<Leaf, c10::Scalar>) {
      text << leaf.type() << leaf.toComplexDouble() << (leaf.isIntegral(true) ? leaf.toLong() : 0);
    } else if constexpr (std::is_arithmetic_v<Leaf> || std::same_as<Leaf, c10::Device>) {
      text << leaf;
    } else {
      static_assert(std::same_as<Leaf, std::nullopt_t>,
                    "a compiled step takes and returns tensors, numbers, enums and strings, and "
                    "tuples, optionals and containers of those");
    }
    text << ',';
  });
  return text.str();
}

}  // namespace refleet::detail
