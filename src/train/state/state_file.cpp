#include "train/state/state_file.h"

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/StringUtil.h>
#include <c10/util/safe_numerics.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "base/checksum.h"
#include "base/format.h"
#include "interop/tensor/storages.h"
#include "train/state/state_tree.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kStateFileFormat = 1;
constexpr std::string_view kMagic = "refleet\n";
constexpr std::int64_t kMostIndexBytes = std::int64_t{1} << 30;
constexpr std::size_t kMostDimensions = 64;

/// The file's last bytes. Later formats keep `format` and `magic` where they are.
struct Trailer {
  std::int64_t index_bytes;
  std::uint64_t head_checksum;
  std::uint64_t index_checksum;
  std::int64_t format;
  std::array<char, kMagic.size()> magic;
};

using TypeName = std::pair<c10::ScalarType, std::string_view>;

/// The names that safetensors gives to dtypes. It has no C128, so json_entry() writes that as F64.
/// The index names every other dtype as torch does.
constexpr auto kTypeNames = std::to_array<TypeName>({{at::kBool, "BOOL"},
                                                     {at::kByte, "U8"},
                                                     {at::kChar, "I8"},
                                                     {at::kShort, "I16"},
                                                     {at::kInt, "I32"},
                                                     {at::kLong, "I64"},
                                                     {at::kUInt16, "U16"},
                                                     {at::kUInt32, "U32"},
                                                     {at::kUInt64, "U64"},
                                                     {at::kFloat8_e5m2, "F8_E5M2"},
                                                     {at::kFloat8_e4m3fn, "F8_E4M3"},
                                                     {at::kFloat8_e8m0fnu, "F8_E8M0"},
                                                     {at::kFloat4_e2m1fn_x2, "F4"},
                                                     {at::kHalf, "F16"},
                                                     {at::kBFloat16, "BF16"},
                                                     {at::kFloat, "F32"},
                                                     {at::kDouble, "F64"},
                                                     {at::kComplexFloat, "C64"},
                                                     {at::kComplexDouble, "C128"}});

std::string name_of(c10::ScalarType dtype) {
  const auto* known = std::ranges::find(kTypeNames, dtype, &TypeName::first);
  return known == kTypeNames.end() ? c10::toString(dtype) : std::string(known->second);
}

c10::ScalarType dtype_named(std::string_view name) {
  for (int number = 0; number < static_cast<int>(c10::ScalarType::Undefined); ++number) {
    const auto dtype = static_cast<c10::ScalarType>(number);
    if (!c10::isQIntType(dtype) && name_of(dtype) == name) {
      return dtype;
    }
  }
  throw std::invalid_argument("it has a tensor of a dtype that this torch lacks");
}

void require_intact(bool holds, const char* otherwise = "its index is damaged") {
  if (!holds) {
    throw std::invalid_argument(otherwise);
  }
}

std::string json_text(std::string_view text) {
  std::string quoted = "\"";
  for (const unsigned char letter : text) {
    const bool is_plain = letter >= ' ' && letter != '"' && letter != '\\';
    quoted += is_plain ? std::string(1, static_cast<char>(letter))
                       : format("\\u{:04x}", static_cast<int>(letter));
  }
  return quoted + '"';
}

std::string json_entry(std::string_view name, StoredTensor tensor) {
  if (tensor.dtype == at::kComplexDouble) {
    tensor.dtype = at::kDouble;
    tensor.sizes.push_back(2);
  } else if (std::ranges::count(kTypeNames, tensor.dtype, &TypeName::first) == 0) {
    // One unknown name would make safetensors refuse the whole file, so give it the bits.
    const std::size_t width = c10::elementSize(tensor.dtype);
    tensor.dtype = width == 1 ? at::kByte : (width == 2 ? at::kUInt16 : at::kUInt32);
  }
  const std::int64_t end = tensor.offset + tensor.bytes();
  // safetensors counts 4-bit numbers, and torch counts pairs of them.
  if (tensor.dtype == at::kFloat4_e2m1fn_x2) {
    tensor.sizes.resize(std::max<std::size_t>(tensor.sizes.size(), 1), 1);
    tensor.sizes.back() *= 2;
  }
  return format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_text(name),
                name_of(tensor.dtype), c10::Join(",", tensor.sizes), tensor.offset, end);
}

template <typename Plain>
std::string raw_bytes(const Plain& plain) {
  return {std::bit_cast<std::array<char, sizeof plain>>(plain).data(), sizeof plain};
}

std::string encode_plain(const c10::IValue& tree) {
  std::vector<at::Tensor> none;
  return encode_tree(tree, none);
}

bool is_dense(const std::vector<std::int64_t>& sizes, const std::vector<std::int64_t>& strides) {
  std::multimap<std::int64_t, std::int64_t> by_stride;
  for (std::size_t axis = 0; axis < sizes.size() && axis < strides.size(); ++axis) {
    if (sizes[axis] != 1) {
      by_stride.emplace(strides[axis], sizes[axis]);
    }
  }
  std::int64_t expected = 1;
  return sizes.size() == strides.size() && std::ranges::all_of(by_stride, [&](const auto& axis) {
           return axis.first == std::exchange(expected, expected * axis.second);
         });
}

StoredTensor decode_tensor(const c10::IValue& entry) {
  require_intact(entry.isTuple() && entry.toTupleRef().size() == 5);
  const c10::ArrayRef<c10::IValue> parts = entry.toTupleRef().elements().asArrayRef();
  require_intact(parts[0].isString() && parts[1].isList() && parts[2].isInt() && parts[3].isInt() &&
                 parts[4].isList());
  require_intact(parts[1].toListRef().size() <= kMostDimensions);
  StoredTensor tensor{.dtype = dtype_named(parts[0].toStringView()),
                      .checksum = static_cast<std::uint64_t>(parts[2].toInt()),
                      .offset = parts[3].toInt()};
  auto most_bytes = static_cast<std::int64_t>(c10::elementSize(tensor.dtype));
  for (const c10::IValue& size : parts[1].toListRef()) {
    require_intact(
        size.isInt() && size.toInt() >= 0 &&
        !c10::mul_overflows(most_bytes, std::max<std::int64_t>(size.toInt(), 1), &most_bytes));
    tensor.sizes.push_back(size.toInt());
  }
  for (const c10::IValue& stride : parts[4].toListRef()) {
    require_intact(stride.isInt() && stride.toInt() >= 0);
    tensor.strides.push_back(stride.toInt());
  }
  require_intact(tensor.strides.empty() || is_dense(tensor.sizes, tensor.strides));
  return tensor;
}

}  // namespace

at::Tensor StoredTensor::to_plain(const at::Tensor& tensor) {
  const at::Tensor plain =
      with_common_dtype(tensor).cpu().resolve_conj().resolve_neg().contiguous();
  return plain.view(tensor.scalar_type());
}

StoredTensor StoredTensor::of(const at::Tensor& tensor) {
  const at::Tensor plain = to_plain(tensor);
  const bool is_permuted = !tensor.is_contiguous() && tensor.is_non_overlapping_and_dense();
  return {.dtype = plain.scalar_type(),
          .sizes = plain.sizes().vec(),
          .strides = is_permuted ? tensor.strides().vec() : std::vector<std::int64_t>(),
          .checksum = detail::checksum(bytes_of(plain))};
}

std::int64_t StoredTensor::bytes() const {
  return c10::multiply_integers(sizes) * static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::string RankIndex::encode() const {
  c10::impl::GenericList entries(c10::AnyType::get());
  entries.emplace_back(tree);
  for (const StoredTensor& tensor : tensors) {
    entries.emplace_back(std::tuple(name_of(tensor.dtype), tensor.sizes,
                                    static_cast<std::int64_t>(tensor.checksum), tensor.offset,
                                    tensor.strides));
  }
  return encode_plain(entries);
}

RankIndex RankIndex::decode(std::string_view bytes) {
  const c10::IValue entries = decode_tree(bytes, {});
  require_intact(entries.isList() && !entries.toListRef().empty() &&
                 entries.toListRef()[0].isString());
  RankIndex index{.tree = entries.toListRef()[0].toStringRef()};
  for (const c10::IValue& entry : entries.toListRef().slice(1)) {
    index.tensors.push_back(decode_tensor(entry));
  }
  return index;
}

StateLayout::StateLayout(std::vector<RankIndex> ranks, const std::vector<std::string>& names,
                         const std::vector<bool>& is_cut, int shards) {
  const auto at = [&](const Block& block) -> StoredTensor& {
    return ranks[block.rank].tensors[block.tensor];
  };
  const auto is_named = [&](const Block& block) {
    return block.rank == 0 && block.tensor < names.size() && !names[block.tensor].empty();
  };
  const auto is_piece = [&](const Block& block) {
    return block.rank < shards && block.tensor < is_cut.size() && is_cut[block.tensor];
  };
  const auto add_pieces = [&](const Block& block) {
    for (int shard = 0; block.rank == 0 && shard < shards; ++shard) {
      blocks.push_back({.rank = shard, .tensor = block.tensor});
    }
  };
  std::map<std::pair<std::uint64_t, std::int64_t>, Block> by_contents;
  std::vector<std::pair<Block, Block>> repeats;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    for (std::size_t tensor = 0; tensor < ranks[rank].tensors.size(); ++tensor) {
      const Block block{.rank = rank, .tensor = tensor};
      const auto [first, is_new] =
          by_contents.try_emplace({at(block).checksum, at(block).bytes()}, block);
      if (is_piece(block)) {
        add_pieces(block);
      } else if (is_new || is_named(block)) {
        blocks.push_back(block);
      } else {
        repeats.emplace_back(block, first->second);
      }
    }
  }
  // The widest types first, so that every tensor is aligned with no gaps.
  std::ranges::stable_sort(blocks, std::greater(),
                           [&](const Block& block) { return c10::elementSize(at(block).dtype); });
  std::string json = R"({"__metadata__":{"format":"pt"})";
  std::int64_t offset = 0;
  for (const Block& block : blocks) {
    at(block).offset = std::exchange(offset, offset + at(block).bytes());
    if (is_piece(block) && block.rank > 0) {
      continue;
    }
    StoredTensor whole = at(block);
    for (int shard = 1; is_piece(block) && shard < shards; ++shard) {
      whole.sizes[0] += ranks[shard].tensors[block.tensor].sizes[0];
    }
    json += json_entry(
        is_named(block) ? names[block.tensor] : format(".refleet.{}.{}", block.rank, block.tensor),
        whole);
  }
  for (const auto& [repeat, first] : repeats) {
    at(repeat).offset = at(first).offset;
  }

  tail = encode_plain(c10::fmap(ranks, [](const RankIndex& rank) { return rank.encode(); }));
  require_intact(std::ssize(tail) <= kMostIndexBytes, "its plain values take more than 1 GiB");
  const auto tail_bytes = static_cast<std::int64_t>(tail.size() + sizeof(Trailer));
  json += json_entry(".refleet.index", {.sizes = {tail_bytes}, .offset = offset}) + '}';
  json.resize((json.size() + 7) / 8 * 8, ' ');
  head = raw_bytes(static_cast<std::int64_t>(json.size())) + json;
  Trailer trailer{.index_bytes = std::ssize(tail),
                  .head_checksum = checksum(head),
                  .index_checksum = checksum(tail),
                  .format = kStateFileFormat};
  std::ranges::copy(kMagic, trailer.magic.begin());
  tail += raw_bytes(trailer);
}

StateReader::StateReader(const std::filesystem::path& file) : file_(file, std::ios::binary) {
  constexpr const char* kNotOurFile = "it was not written by refleet's save, or has been cut short";
  if (!file_) {
    throw std::invalid_argument(std::generic_category().message(errno));
  }
  const std::int64_t end = static_cast<std::int64_t>(file_.seekg(0, std::ios::end).tellg()) -
                           static_cast<std::int64_t>(sizeof(Trailer));
  require_intact(end >= 8, kNotOurFile);
  Trailer trailer{};
  std::memcpy(&trailer, read_bytes(end, sizeof trailer).data(), sizeof trailer);
  require_intact(std::ranges::equal(trailer.magic, kMagic), kNotOurFile);
  if (trailer.format != kStateFileFormat) {
    throw std::invalid_argument(
        format("it has format {}, and this refleet reads format {}; upgrade refleet",
               trailer.format, kStateFileFormat));
  }
  std::int64_t json_bytes = 0;
  std::memcpy(&json_bytes, read_bytes(0, sizeof json_bytes).data(), sizeof json_bytes);
  for (const std::int64_t bytes : {json_bytes, trailer.index_bytes}) {
    require_intact(bytes >= 0 && bytes <= kMostIndexBytes);
  }
  data_start_ = 8 + json_bytes;
  data_bytes_ = end - trailer.index_bytes - data_start_;
  require_intact(data_bytes_ >= 0);
  const std::string index = read_bytes(end - trailer.index_bytes, trailer.index_bytes);
  identity_ = checksum(index);
  require_intact(identity_ == trailer.index_checksum &&
                 checksum(read_bytes(0, data_start_)) == trailer.head_checksum);
  const c10::IValue ranks = decode_tree(index, {});
  require_intact(ranks.isList() && !ranks.toListRef().empty());
  for (const c10::IValue& rank : ranks.toListRef()) {
    require_intact(rank.isString());
    ranks_.push_back(rank.toStringRef());
  }
}

void StateReader::read_into(char* target, std::int64_t offset, std::int64_t count) {
  require_intact(static_cast<bool>(file_.seekg(offset).read(target, count)), "reading it failed");
}

std::string StateReader::read_bytes(std::int64_t offset, std::int64_t count) {
  std::string bytes(count, '\0');
  read_into(bytes.data(), offset, count);
  return bytes;
}

c10::IValue StateReader::outline(int rank) {
  const RankIndex index = RankIndex::decode(ranks_.at(rank));
  std::vector<at::Tensor> tensors;
  for (const StoredTensor& stored : index.tensors) {
    require_intact(stored.offset >= 0 && stored.bytes() <= data_bytes_ - stored.offset);
    const at::Tensor& tensor = tensors.emplace_back(
        make_dataless_tensor(c10::kCPU, {.dtype = stored.dtype,
                                         .sizes = c10::DimVector(c10::IntArrayRef(stored.sizes)),
                                         .strides = c10::contiguous_strides(stored.sizes)}));
    outlined_.try_emplace(tensor.unsafeGetTensorImpl(), tensor, stored);
  }
  return decode_tree(index.tree, tensors);
}

at::Tensor StateReader::fetch(const at::Tensor& tensor) {
  const auto found = outlined_.find(tensor.unsafeGetTensorImpl());
  if (found == outlined_.end()) {
    return tensor;
  }
  const StoredTensor& stored = found->second.second;
  at::Tensor plain = at::empty(stored.sizes, stored.dtype);
  read_into(static_cast<char*>(plain.mutable_data_ptr()), data_start_ + stored.offset,
            stored.bytes());
  require_intact(checksum(bytes_of(plain)) == stored.checksum, "a tensor in it is damaged");
  if (stored.strides.empty()) {
    return plain;
  }
  at::Tensor permuted = at::empty_strided(stored.sizes, stored.strides, stored.dtype);
  with_common_dtype(permuted).copy_(with_common_dtype(plain));
  return permuted;
}

}  // namespace refleet::detail
