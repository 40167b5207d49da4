#include "train/state/state_tree.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "base/format.h"
#include "interop/tensor/storages.h"
#include "train/state/state_fields.h"

namespace refleet::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Every node is its tag and one 64-bit word: its value, its length, or its number of items.
enum Tag : char {
  kNothing = 'n',
  kBool = 'b',
  kInt = 'i',
  kReal = 'r',
  kText = 's',
  kTensor = 't',
  kList = 'l',
  kTuple = 'u',
  kDict = 'd',
};

constexpr std::size_t kNodeBytes = 1 + sizeof(std::int64_t);

bool is_key(const c10::IValue& value) {
  return value.isString() || value.isInt() || value.isDouble() || value.isBool();
}

void require_key(const c10::IValue& value) {
  if (!is_key(value)) {
    throw std::invalid_argument("it has a dict whose keys are not text or numbers");
  }
}

void require_depth(int depth) {
  if (depth > kMostStateDepth) {
    throw std::invalid_argument(
        format("its values nest more than {} levels deep", kMostStateDepth));
  }
}

void encode_node(const c10::IValue& value, int depth, std::string& bytes,
                 std::vector<at::Tensor>& tensors) {
  require_depth(depth);
  const auto put = [&](Tag tag, std::int64_t word) {
    bytes += static_cast<char>(tag);
    bytes.append(std::bit_cast<std::array<char, sizeof word>>(word).data(), sizeof word);
  };
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
    put(kNothing, 0);
  } else if (value.isBool()) {
    put(kBool, static_cast<std::int64_t>(value.toBool()));
  } else if (value.isInt()) {
    put(kInt, value.toInt());
  } else if (value.isDouble()) {
    put(kReal, std::bit_cast<std::int64_t>(value.toDouble()));
  } else if (value.isString()) {
    put(kText, std::ssize(value.toStringRef()));
    bytes += value.toStringRef();
  } else if (value.isTensor()) {
    if (const char* kind = unusual_kind(value.toTensor())) {
      throw std::invalid_argument(format("it has a {} tensor; use plain dense ones", kind));
    }
    put(kTensor, std::ssize(tensors));
    tensors.push_back(value.toTensor().detach());
  } else if (value.isList() || value.isTuple()) {
    const c10::ArrayRef<c10::IValue> items = items_of(value);
    put(value.isList() ? kList : kTuple, std::ssize(items));
    for (const c10::IValue& item : items) {
      encode_node(item, depth + 1, bytes, tensors);
    }
  } else if (value.isGenericDict()) {
    put(kDict, std::ssize(value.toGenericDict()));
    for (const auto& entry : value.toGenericDict()) {
      require_key(entry.key());
      encode_node(entry.key(), depth + 1, bytes, tensors);
      encode_node(entry.value(), depth + 1, bytes, tensors);
    }
  } else {
    throw std::invalid_argument(format("it has a value of the kind {}", value.tagKind()));
  }
}

class Decoder {
 public:
  Decoder(std::string_view bytes, std::span<const at::Tensor> tensors)
      : rest_(bytes), tensors_(tensors) {}

  c10::IValue whole() {
    c10::IValue tree = next(0);
    require(rest_.empty());
    return tree;
  }

 private:
  static void require(bool holds) {
    if (!holds) {
      throw std::invalid_argument("its index is damaged");
    }
  }

  std::string_view take(std::uint64_t count) {
    require(count <= rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  c10::IValue next(int depth) {
    require_depth(depth);
    const std::string_view node = take(kNodeBytes);
    std::uint64_t word = 0;
    std::memcpy(&word, &node[1], sizeof word);
    switch (node[0]) {
      case kNothing:
        return {};
      case kBool:
        return word != 0;
      case kInt:
        return static_cast<std::int64_t>(word);
      case kReal:
        return std::bit_cast<double>(word);
      case kText:
        return std::string(take(word));
      case kTensor:
        require(word < tensors_.size());
        return tensors_[word];
      case kDict:
        return dict(word, depth);
      default:
        require(node[0] == kList || node[0] == kTuple);
    }
    c10::impl::GenericList items(c10::AnyType::get());
    for (; word > 0; --word) {
      items.push_back(next(depth + 1));
    }
    return node[0] == kList ? c10::IValue(items) : c10::ivalue::Tuple::create(items.vec());
  }

  StateDict dict(std::uint64_t count, int depth) {
    StateDict entries = make_state_dict();
    for (; count > 0; --count) {
      const c10::IValue key = next(depth + 1);
      require(is_key(key));
      entries.insert_or_assign(key, next(depth + 1));
    }
    return entries;
  }

  std::string_view rest_;
  std::span<const at::Tensor> tensors_;
};

}  // namespace

std::string encode_tree(const c10::IValue& tree, std::vector<at::Tensor>& tensors) {
  std::string bytes;
  encode_node(tree, 0, bytes, tensors);
  return bytes;
}

c10::IValue decode_tree(std::string_view bytes, std::span<const at::Tensor> tensors) {
  return Decoder(bytes, tensors).whole();
}

c10::ArrayRef<c10::IValue> items_of(const c10::IValue& sequence) {
  return sequence.isList() ? sequence.toListRef() : sequence.toTupleRef().elements().asArrayRef();
}

c10::IValue map_children(
    const c10::IValue& tree,
    const std::function<c10::IValue(const c10::IValue&, const c10::IValue&)>& map) {
  if (tree.isGenericDict()) {
    const StateDict entries = make_state_dict();
    for (const auto& entry : tree.toGenericDict()) {
      entries.insert(entry.key(), map(entry.key(), entry.value()));
    }
    return entries;
  }
  if (!tree.isList() && !tree.isTuple()) {
    return tree;
  }
  const c10::impl::GenericList items(c10::AnyType::get());
  for (const c10::IValue& item : items_of(tree)) {
    items.push_back(map(std::ssize(items), item));
  }
  return tree.isList() ? c10::IValue(items) : c10::ivalue::Tuple::create(items.vec());
}

c10::IValue map_tensors(const c10::IValue& tree,
                        const std::function<at::Tensor(const at::Tensor&)>& map) {
  return tree.isTensor() ? map(tree.toTensor())
                         : map_children(tree, [&](const c10::IValue& /*key*/, const auto& child) {
                             return map_tensors(child, map);
                           });
}

at::Tensor with_common_dtype(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBits16) {
    return tensor.view(at::kShort);
  }
  return tensor.itemsize() == 1 && !tensor.is_neg() ? tensor.view(at::kByte) : tensor;
}

std::string_view bytes_of(const at::Tensor& plain) {
  return {static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()};
}

at::Tensor copy_bytes(std::string_view bytes) {
  at::Tensor copy = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, static_cast<char*>(copy.mutable_data_ptr()));
  return copy;
}

}  // namespace refleet::detail
