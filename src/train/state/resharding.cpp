#include "train/state/resharding.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <tuple>
#include <utility>

#include "train/state/saved_optimizer.h"
#include "train/state/state_tree.h"

namespace refleet::detail {
namespace {

/// Gives a tensor's values, which may still be in the file.
using Fetch = std::function<at::Tensor(const at::Tensor&)>;

std::int64_t elements_in(const c10::IValue& tree) {
  std::int64_t elements = 0;
  map_tensors(tree, [&](const at::Tensor& tensor) {
    elements += tensor.numel();
    return tensor;
  });
  return elements;
}

/// The owner's version. Others may have kept a count of zero, or empty tensors.
const c10::IValue& fullest(const std::vector<c10::IValue>& versions) {
  return *std::ranges::max_element(versions, {}, [](const c10::IValue& version) {
    return version.isNone() ? -1 : (version.isInt() ? version.toInt() : elements_in(version));
  });
}

/// Of the tensor whose rows these are. Empty if they are no such thing.
c10::DimVector whole_sizes_of(const std::vector<at::Tensor>& pieces) {
  c10::DimVector sizes(pieces.front().sizes());
  for (const at::Tensor& piece : std::span(pieces).subspan(1)) {
    if (sizes.empty() || piece.dim() == 0 ||
        piece.sizes().slice(1) != c10::IntArrayRef(sizes).slice(1)) {
      return {};
    }
    sizes[0] += piece.size(0);
  }
  return sizes;
}

at::Tensor own_share_of(const at::Tensor& primary, std::vector<at::Tensor> pieces,
                        const OwnShare& share, const Fetch& fetch) {
  const bool is_whole = primary.sizes() == c10::IntArrayRef(share.sizes);
  pieces = is_whole ? std::vector{primary} : pieces;
  if ((is_whole && !share.rows) || share.sizes.empty() || whole_sizes_of(pieces) != share.sizes) {
    return fetch(primary);
  }
  const auto [begin, end] = share.rows.value_or(RowSpan{.end = share.sizes[0]});
  std::vector<at::Tensor> own;
  std::int64_t first = 0;
  for (const at::Tensor& piece : pieces) {
    if (first < end && first + piece.size(0) > begin) {
      own.push_back(fetch(piece).slice(0, std::max<std::int64_t>(begin - first, 0), end - first));
    }
    first += piece.size(0);
  }
  c10::DimVector no_rows = share.sizes;
  no_rows[0] = 0;
  return own.empty() ? at::empty(no_rows, primary.scalar_type()) : at::cat(own);
}

c10::IValue child_of(const c10::IValue& tree, const c10::IValue& key) {
  if (tree.isGenericDict()) {
    return tree.toGenericDict().contains(key) ? tree.toGenericDict().at(key) : c10::IValue();
  }
  if (tree.isList() || tree.isTuple()) {
    const auto items = items_of(tree);
    return key.isInt() && key.toInt() < std::ssize(items) ? items[key.toInt()] : c10::IValue();
  }
  return {};
}

/// `versions` has each shard's state for one weight, or None.
c10::IValue own_share_of(const std::vector<c10::IValue>& versions, const c10::IValue& primary,
                         const OwnShare& share, const Fetch& fetch) {
  if (primary.isTensor()) {
    std::vector<at::Tensor> pieces;
    for (const c10::IValue& version : versions) {
      if (version.isTensor()) {
        pieces.push_back(version.toTensor());
      }
    }
    return own_share_of(primary.toTensor(), std::move(pieces), share, fetch);
  }
  return map_children(primary, [&](const c10::IValue& key, const c10::IValue& child) {
    const auto children =
        c10::fmap(versions, [&](const c10::IValue& version) { return child_of(version, key); });
    return own_share_of(children, child, share, fetch);
  });
}

/// A field of one weight is named as in "lamb.mean.<the weight's name>".
const OwnShare* share_for_field(std::string_view field, const SharesByName& shares) {
  const std::size_t dot = field.find('.', field.find('.') + 1);
  const auto found = dot == std::string_view::npos || field.starts_with("sharding.") ||
                             field.starts_with("amp.finite.")
                         ? shares.end()
                         : shares.find(std::string(field.substr(dot + 1)));
  return found == shares.end() ? nullptr : &found->second;
}

StateDict own_fields(const StateDict& own, const std::vector<c10::IValue>& shards,
                     const SharesByName& shares, const Fetch& fetch) {
  // Without a unit, a cycle's sums have not been reduced, and each rank has its own whole ones.
  const bool has_sharded_sums = own.contains("window.unit");
  const auto share_for = [&](const c10::IValue& key) -> const OwnShare* {
    const std::string_view name = key.isString() ? key.toStringView() : "";
    return has_sharded_sums || !name.starts_with("window.") ? share_for_field(name, shares)
                                                            : nullptr;
  };
  StateDict fields = make_state_dict();
  for (const auto& entry : own) {
    if (share_for(entry.key()) == nullptr) {
      fields.insert(entry.key(), map_tensors(entry.value(), fetch));
    }
  }
  for (const c10::IValue& shard : shards) {
    for (const auto& entry : shard.toGenericDict()) {
      const OwnShare* share = share_for(entry.key());
      if (share == nullptr || fields.contains(entry.key())) {
        // Every rank must notice a field of a weight that this optimizer lacks.
        fields.insert(entry.key(), c10::IValue());
        continue;
      }
      const auto versions =
          c10::fmap(shards, [&](const c10::IValue& each) { return child_of(each, entry.key()); });
      const c10::IValue& primary = fullest(versions);
      if (share->is_kept) {
        fields.insert(entry.key(), own_share_of(versions, primary, *share, fetch));
      } else if (entry.key().toStringView().starts_with("window.")) {
        // Every rank must know that the weight has a gradient.
        fields.insert(entry.key(), map_tensors(primary, [](const at::Tensor& sum) {
                        return at::empty({0}, sum.scalar_type());
                      }));
      }
    }
  }
  return fields;
}

/// Takes out what ties the fields to the rank and the shard that saved them.
void forget_place(const StateDict& fields, bool is_mid_cycle) {
  std::vector<std::string> names;
  for (const auto& entry : fields) {
    const std::string& name = entry.key().toStringRef();
    if (name.starts_with("sharding.") ||
        (!is_mid_cycle && (name.starts_with("window.") || name == "rank" || name == "ranks"))) {
      names.push_back(name);
    }
  }
  for (const std::string& name : names) {
    std::ignore = fields.erase(name);
  }
}

}  // namespace

OwnShare OwnShare::of(const Weights& weights, int index) {
  const Owners& owners = weights.owners();
  OwnShare share{.sizes = weights.all()[index].sizes, .is_kept = owners.has_part(index)};
  if (owners.is_cut(index)) {
    share.rows = owners.rows_of(share.sizes[0], owners.own_shard());
  }
  return share;
}

SharesByName shares_of(const Weights& weights) {
  SharesByName shares;
  for (const int index : weights.indices()) {
    shares.emplace(weights.all()[index].name, OwnShare::of(weights, index));
  }
  return shares;
}

StateDict own_fields(const StateDict& fields, const SharesByName& shares) {
  return own_fields(fields, {fields}, shares, std::identity());
}

SavedShards::SavedShards(StateReader& reader, int rank)
    : reader_(reader), own_(reader.outline(rank).toGenericDict()) {
  c10::IValue degree = child_of(own_, "shards");
  if (degree.isNone()) {
    degree = child_of(SavedOptimizer(own_.at("optimizer"), reader).fields(), "sharding.degree");
  }
  const std::int64_t count = degree.isNone() ? 1 : degree.toInt();
  TORCH_CHECK(count >= 1 && count <= reader.ranks());
  for (int shard = 0; shard < count; ++shard) {
    shards_.push_back(shard == rank % count ? own_ : reader.outline(shard).toGenericDict());
  }
}

bool SavedShards::is_mid_cycle() const {
  const c10::IValue count =
      child_of(SavedOptimizer(own_.at("optimizer"), reader_).fields(), "micro_batches");
  return count.isInt() && count.toInt() > 0;
}

c10::IValue SavedShards::own(const std::string& key) const {
  return map_tensors(child_of(own_, key), std::bind_front(&StateReader::fetch, &reader_));
}

StateDict SavedShards::model(const SharesByName& shares) const {
  const Fetch fetch = std::bind_front(&StateReader::fetch, &reader_);
  const auto own_entry = [&](const c10::IValue& name, const c10::IValue& value) -> c10::IValue {
    const auto share = name.isString() ? shares.find(name.toStringRef()) : shares.end();
    if (share == shares.end() || !value.isTensor()) {
      return map_tensors(value, fetch);
    }
    const bool is_cut = !child_of(child_of(own_, "cut"), name).isNone();
    std::vector<at::Tensor> pieces{value.toTensor()};
    c10::DimVector sizes(pieces[0].sizes());
    if (is_cut) {
      pieces = c10::fmap(shards_, [&](const StateDict& shard) {
        return child_of(shard.at("model"), name).toTensor();
      });
      sizes = whole_sizes_of(pieces);
    }
    // A piece of another tensor could pass for this rank's rows.
    if (const OwnShare& own = share->second; (is_cut || own.rows) && sizes != own.sizes) {
      throw std::invalid_argument(
          c10::str("its '", name, "' has the shape ", c10::IntArrayRef(sizes), ", and the model's ",
                   c10::IntArrayRef(own.sizes), ". Build the model as it was when saved"));
    }
    return own_share_of(value.toTensor(), std::move(pieces), share->second, fetch);
  };
  return map_children(own_.at("model"), own_entry).toGenericDict();
}

c10::IValue SavedShards::optimizer(const std::vector<OwnShare>& by_position,
                                   const SharesByName& by_name) const {
  const Fetch fetch = std::bind_front(&StateReader::fetch, &reader_);
  const std::vector<SavedOptimizer> shards = c10::fmap(shards_, [&](const StateDict& shard) {
    return SavedOptimizer(shard.at("optimizer"), reader_);
  });
  // A copy, since this rank's tree may be one of the shards.
  SavedOptimizer result(map_tensors(own_.at("optimizer"), std::identity()), reader_);
  for (std::size_t position = 0; position < by_position.size(); ++position) {
    const auto versions =
        c10::fmap(shards, [&](const SavedOptimizer& shard) { return shard.state_at(position); });
    const OwnShare& share = by_position[position];
    result.set_state_at(position, share.is_kept
                                      ? own_share_of(versions, fullest(versions), share, fetch)
                                      : c10::IValue());
  }
  if (const c10::IValue own = result.fields(); !own.isNone()) {
    const StateDict fields =
        own_fields(own.toGenericDict(),
                   c10::fmap(shards, [](const SavedOptimizer& shard) { return shard.fields(); }),
                   by_name, fetch);
    forget_place(fields, is_mid_cycle());
    result.set_fields(fields);
  }
  return map_tensors(result.tree(), fetch);
}

}  // namespace refleet::detail
