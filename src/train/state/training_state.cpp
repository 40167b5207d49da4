#include "train/state/training_state.h"

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <exception>
#include <map>
#include <optional>
#include <regex>
#include <set>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "base/checksum.h"
#include "base/files.h"
#include "base/format.h"
#include "interop/tensor/generators.h"
#include "interop/tensor/storages.h"
#include "recompute/named_streams.h"
#include "train/state/resharding.h"
#include "train/state/saved_optimizer.h"
#include "train/state/state_file.h"
#include "train/state/state_tree.h"

namespace refleet::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFileName = "state.safetensors";

/// Returns the `size` bytes of `root` on every rank's device. Only that rank's `own` are read.
at::Tensor broadcast_bytes(const Ranks& ranks, int root, std::string_view own, std::int64_t size) {
  const at::Tensor sent = root == ranks.group.rank()
                              ? copy_bytes(own).to(ranks.device)
                              : at::empty({size}, at::device(ranks.device).dtype(at::kByte));
  if (size > 0) {
    ranks.group.broadcast(sent, root);
  }
  return sent;
}

std::vector<std::string> all_gather_text(const Ranks& ranks, const std::string& own) {
  const at::Tensor sizes =
      ranks.group
          .all_gather(at::full({}, std::ssize(own), at::device(ranks.device).dtype(at::kLong)))
          .cpu();
  std::vector<std::string> texts;
  texts.reserve(ranks.group.size());
  for (int rank = 0; rank < ranks.group.size(); ++rank) {
    texts.emplace_back(
        bytes_of(broadcast_bytes(ranks, rank, own, sizes[rank].item<std::int64_t>()).cpu()));
  }
  return texts;
}

/// Holds back a rank's first error until all ranks can throw together, so that none hangs.
class CollectiveAttempt {
 public:
  CollectiveAttempt(const Ranks& ranks, std::string doing)
      : ranks_(ranks), doing_(std::move(doing)) {}

  /// Does nothing after an error.
  template <typename Action>
  void run(const Action& action) {
    try {
      if (!error_) {
        action();
      }
    } catch (const std::invalid_argument& error) {
      cause_ = error.what();
      error_ = std::make_exception_ptr(std::invalid_argument(format("{}: {}", doing_, cause_)));
    } catch (const std::exception& error) {
      cause_ = std::string("failed: ") + error.what();
      error_ = std::current_exception();
    }
  }

  void throw_if_any_failed() {
    const std::vector<std::string> causes = all_gather_text(ranks_, cause_);
    if (error_) {
      std::rethrow_exception(error_);
    }
    for (int rank = 0; rank < std::ssize(causes); ++rank) {
      if (!causes[rank].empty()) {
        throw std::runtime_error(format("{}, because of rank {}: {}", doing_, rank, causes[rank]));
      }
    }
  }

 private:
  const Ranks& ranks_;
  std::string doing_;
  std::string cause_;
  std::exception_ptr error_;
};

std::vector<at::Tensor> states_of(const std::vector<at::Generator>& generators) {
  return c10::fmap(generators, [](const at::Generator& one) { return copy_of(one).get_state(); });
}

/// The states of devices that this process lacks are left out.
std::vector<at::Generator> generators_from(const c10::IValue& states) {
  std::vector<at::Generator> generators = default_generators();
  generators.resize(std::min(generators.size(), states.toListRef().size()));
  for (std::size_t index = 0; at::Generator& generator : generators) {
    generator = copy_of(generator);
    generator.set_state(states.toListRef()[index++].toTensor());
  }
  return generators;
}

/// The states of torch's default generators and of the named random streams.
c10::IValue save_generators() {
  StateDict streams = make_state_dict();
  for (const NamedStreams all = named_streams(); const auto& [name, stream] : *all) {
    if (stream.is_open) {
      throw std::invalid_argument(
          format("the random stream \"{}\" is in use; leave its scope first", name));
    }
    streams.insert(name,
                   std::tuple(static_cast<std::int64_t>(stream.seed), states_of(stream.states)));
  }
  return c10::ivalue::Tuple::create(states_of(default_generators()), streams);
}

/// Checks the saved generators now, and returns a function that installs them.
std::function<void()> prepare_generators(const c10::IValue& saved) {
  const auto& parts = saved.toTupleRef().elements();
  const auto streams = std::make_shared<std::map<std::string, NamedStream>>();
  for (const auto& entry : parts.at(1).toGenericDict()) {
    const auto& stream = entry.value().toTupleRef().elements();
    (*streams)[entry.key().toStringRef()] = {
        .seed = static_cast<std::uint64_t>(stream.at(0).toInt()),
        .states = generators_from(stream.at(1))};
  }
  return [streams, defaults = generators_from(parts.at(0))] {
    for (std::size_t index = 0; index < defaults.size(); ++index) {
      assign_state(default_generators()[index], defaults[index]);
    }
    set_named_streams(streams);
  };
}

/// Identifies a tensor, also through the detached alias that a state dict holds.
using Address = std::pair<const c10::StorageImpl*, std::int64_t>;

Address address_of(const at::Tensor& tensor) {
  return unusual_kind(tensor) != nullptr
             ? Address()
             : Address(tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset());
}

std::map<Address, std::string> names_by_address(const StateDict& model) {
  std::map<Address, std::string> names;
  for (const auto& entry : model) {
    if (entry.key().isString() && entry.value().isTensor()) {
      names.try_emplace(address_of(entry.value().toTensor()), entry.key().toStringRef());
    }
  }
  return names;
}

/// The parameters that the optimizer trains and the model lacks, such as a loss's temperature.
std::vector<at::Tensor> other_parameters(const RankState& state) {
  const std::map<Address, std::string> names = names_by_address(state.model);
  std::vector<at::Tensor> others;
  for (const std::vector<at::Tensor>& parameters : state.parameter_groups) {
    std::ranges::copy_if(parameters, std::back_inserter(others), [&](const at::Tensor& parameter) {
      return !names.contains(address_of(parameter));
    });
  }
  return others;
}

/// Finds what this rank has of the tensors of a RankState.
class ShareFinder {
 public:
  explicit ShareFinder(const RankState& state) : state_(state) {
    for (const auto& [sharded, local, first_row] : state.cuts) {
      const OwnShare share{.sizes = c10::DimVector(sharded.sizes()),
                           .rows = RowSpan{.begin = first_row, .end = first_row + local.size(0)}};
      cut_[address_of(local)] = by_identity_[sharded.unsafeGetTensorImpl()] = share;
    }
  }

  [[nodiscard]] bool is_sharded() const {
    return !cut_.empty() || (state_.weights != nullptr && state_.weights->owners().degree() > 1);
  }
  [[nodiscard]] OwnShare of_tensor(const at::Tensor& tensor) const {
    const auto found = cut_.find(address_of(tensor));
    return found == cut_.end() ? OwnShare{.sizes = c10::DimVector(tensor.sizes())} : found->second;
  }
  [[nodiscard]] SharesByName of_model() const {
    SharesByName shares;
    for (const auto& entry : state_.model) {
      if (entry.key().isString() && entry.value().isTensor()) {
        shares.emplace(entry.key().toStringRef(), of_tensor(entry.value().toTensor()));
      }
    }
    return shares;
  }
  /// Of the optimizer's state, for each parameter of its groups.
  [[nodiscard]] std::vector<OwnShare> of_states() const {
    std::vector<OwnShare> shares;
    for (const std::vector<at::Tensor>& parameters : state_.parameter_groups) {
      for (const at::Tensor& parameter : parameters) {
        const int index =
            state_.weights != nullptr ? state_.weights->index_of(parameter) : Weights::kAbsent;
        shares.push_back(index == Weights::kAbsent ? of_tensor(parameter)
                                                   : OwnShare::of(*state_.weights, index));
      }
    }
    return shares;
  }
  [[nodiscard]] SharesByName of_fields() const {
    if (state_.weights == nullptr) {
      return {};
    }
    SharesByName shares = shares_of(*state_.weights);
    for (const Weight& weight : state_.weights->all()) {
      if (const auto cut = by_identity_.find(weight.parameter.unsafeGetTensorImpl());
          cut != by_identity_.end()) {
        shares[weight.name] = cut->second;
      }
    }
    return shares;
  }

 private:
  const RankState& state_;
  std::map<Address, OwnShare> cut_;
  std::map<const c10::TensorImpl*, OwnShare> by_identity_;
};

/// These strings are saved and compared, so they are part of the file format.
std::vector<std::string> describe_optimizer(const RankState& state) {
  if (state.optimizer_class.empty()) {
    return {};
  }
  std::map<Address, std::string> names = names_by_address(state.model);
  const ShareFinder shares(state);
  std::set<std::string> switches(state.switches.begin(), state.switches.end());
  switches.erase("recompute");
  std::vector<std::string> items{state.optimizer_class,
                                 format("switches [{}]", c10::Join(", ", switches))};
  for (int group = 0; const std::vector<at::Tensor>& parameters : state.parameter_groups) {
    for (const at::Tensor& parameter : parameters) {
      items.push_back(format("group {}: {}[{}]", group, names[address_of(parameter)],
                             c10::Join(", ", shares.of_tensor(parameter).sizes)));
    }
    ++group;
  }
  return items;
}

/// The model comes first, so that its tensors' indices match names_of_tensors().
c10::IValue to_tree(const RankState& state) {
  StateDict tree = make_state_dict();
  tree.insert("model", state.model);
  tree.insert("optimizer_kind", describe_optimizer(state));
  tree.insert("optimizer", state.optimizer);
  if (const std::vector<at::Tensor> others = other_parameters(state); !others.empty()) {
    tree.insert("other_parameters", others);
  }
  tree.insert("generators", save_generators());
  tree.insert("foreign_generators", state.host_generators);
  tree.insert("extra", state.extra);
  if (!state.cuts.empty()) {
    const StateDict cut = make_state_dict();
    for (const auto& [name, share] : ShareFinder(state).of_model()) {
      if (share.rows) {
        cut.insert(name, true);
      }
    }
    tree.insert("shards", state.shards);
    tree.insert("cut", cut);
  }
  return tree;
}

std::vector<std::string> names_of_tensors(const StateDict& model) {
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
  for (const auto& entry : model) {
    encode_tree(entry.value(), tensors);
    const bool is_named = entry.value().isTensor() && entry.key().isString();
    names.resize(tensors.size(), is_named ? entry.key().toStringRef() : "");
  }
  return names;
}

std::string describe(const c10::IValue& value) {
  return value.isTensor() ? TensorMeta::of(value.toTensor()).type_name() : "no tensor";
}

void require_same_model(const StateDict& present, const StateDict& saved, bool in_dtype) {
  const auto refuse = [](const auto&... difference) {
    throw std::invalid_argument(c10::str(difference..., ". Build the model as it was when saved"));
  };
  for (const auto& entry : present) {
    if (!saved.contains(entry.key())) {
      refuse("it has no '", entry.key(), "', which the model has");
    }
    const c10::IValue& now = entry.value();
    const c10::IValue then = saved.at(entry.key());
    if (!now.isTensor()) {
      continue;
    }
    if (!then.isTensor() || then.toTensor().sizes() != now.toTensor().sizes()) {
      refuse("its '", entry.key(), "' is ", describe(then), ", and the model's is ", describe(now));
    }
    if (in_dtype && then.toTensor().scalar_type() != now.toTensor().scalar_type()) {
      refuse("its '", entry.key(), "' is ", short_dtype_name(then.toTensor().scalar_type()),
             ", and the model's is ", short_dtype_name(now.toTensor().scalar_type()),
             ", so only the model alone can be loaded");
    }
  }
  for (const auto& entry : saved) {
    if (!present.contains(entry.key())) {
      refuse("it has '", entry.key(), "', which the model has not");
    }
  }
}

/// Leaves out the switches that come and go with the number of ranks, and keep no state.
std::vector<std::string> for_any_ranks(std::vector<std::string> items) {
  if (items.size() > 1) {
    static const std::regex kSwitches("(, )?(sharding|fp16_allreduce)");
    items[1] =
        std::regex_replace(std::regex_replace(items[1], kSwitches, ""), std::regex("\\[, "), "[");
  }
  return items;
}

void require_same_optimizer(const std::vector<std::string>& present,
                            const std::vector<std::string>& saved) {
  if (const auto [now, then] = std::ranges::mismatch(present, saved); present != saved) {
    throw std::invalid_argument(format(
        "its optimizer has `{}` where this one has `{}`. Build the optimizer as it was, or load "
        "the model alone",
        then == saved.end() ? "nothing" : *then, now == present.end() ? "nothing" : *now));
  }
}

/// Checks the saved parameters now, and returns a function that copies them.
std::function<void()> prepare_other_parameters(const RankState& present, const c10::IValue& list) {
  const std::vector<at::Tensor> others = other_parameters(present);
  const std::vector<c10::IValue> saved =
      list.isNone() ? std::vector<c10::IValue>() : list.toListRef().vec();
  if (!std::ranges::equal(others, saved, [](const at::Tensor& now, const c10::IValue& then) {
        return describe(now) == describe(then);
      })) {
    throw std::invalid_argument(
        "its parameters outside the model differ from this optimizer's in dtype or number. Build "
        "them as they were");
  }
  return [others, saved] {
    for (std::size_t index = 0; index < others.size(); ++index) {
      others[index].copy_(saved[index].toTensor());
    }
  };
}

/// A damaged tensor keeps its own message.
template <typename Read>
auto read_parts(const Read& read) {
  try {
    return read();
  } catch (const std::invalid_argument&) {
    throw;
  } catch (const std::exception&) {
    throw std::invalid_argument(
        "it lacks a part, or its generators' states do not suit this torch");
  }
}

/// What has been read and checked, and is ready to be put in place.
struct LoadedState {
  RankState state;
  std::function<void()> install_generators = [] {};
  std::function<void()> install_other_parameters = [] {};
};

LoadedState read_state(StateReader& reader, const RankState& now, const Group& group) {
  const bool resumes = !now.optimizer_class.empty();
  const ShareFinder shares(now);
  const SavedShards saved =
      read_parts([&] { return SavedShards(reader, resumes ? group.rank() % reader.ranks() : 0); });
  const bool reshards = saved.is_sharded() || shares.is_sharded();
  if (resumes && reader.ranks() != group.size() && (!reshards || saved.is_mid_cycle())) {
    throw std::invalid_argument(format(
        "it was saved by {} ranks{}, and this job has {}. Start as many, or load the "
        "model alone",
        reader.ranks(), reshards ? " between the micro-batches of an update" : "", group.size()));
  }
  LoadedState loaded;
  loaded.state.model = read_parts([&] { return saved.model(shares.of_model()); });
  loaded.state.extra = saved.own("extra");
  require_same_model(now.model, loaded.state.model, /*in_dtype=*/resumes);
  if (!resumes) {
    return loaded;
  }
  const std::vector<std::string> saved_kind = read_parts([&] {
    return c10::fmap(saved.own("optimizer_kind").toListRef(),
                     [](const c10::IValue& item) { return item.toStringRef(); });
  });
  const std::vector<std::string> kind = describe_optimizer(now);
  require_same_optimizer(reshards ? for_any_ranks(kind) : kind,
                         reshards ? for_any_ranks(saved_kind) : saved_kind);
  read_parts([&] {
    loaded.install_other_parameters = prepare_other_parameters(now, saved.own("other_parameters"));
    loaded.state.optimizer =
        reshards ? saved.optimizer(shares.of_states(), shares.of_fields()) : saved.own("optimizer");
    // Copies of another rank's generators would repeat its dropout masks.
    if (group.rank() < reader.ranks()) {
      loaded.install_generators = prepare_generators(saved.own("generators"));
      loaded.state.host_generators = saved.own("foreign_generators");
    }
  });
  // Each shard has fields of its own, so one rank alone may refuse them.
  if (reshards && now.cuts.empty() && now.check_fields) {
    if (const c10::IValue fields = SavedOptimizer(loaded.state.optimizer, reader).fields();
        fields.isGenericDict()) {
      now.check_fields(fields.toGenericDict());
    }
  }
  return loaded;
}

}  // namespace

void save_state(const fs::path& folder, const Ranks& ranks,
                const std::function<RankState()>& collect) {
  const c10::NoGradGuard no_grad;
  // Makes the model's device current, so that its generator is the one saved.
  const c10::DeviceGuard on_device(ranks.device);
  const int own_rank = ranks.group.rank();
  CollectiveAttempt attempt(ranks, format("cannot save the state to '{}'", folder.string()));
  std::vector<at::Tensor> tensors;
  std::vector<std::string> names;
  std::vector<bool> is_cut;
  int shards = 1;
  std::string index;
  std::optional<DraftFile> draft;
  attempt.run([&] {
    const RankState state = collect();
    const std::string tree = encode_tree(to_tree(state), tensors);
    index = RankIndex{.tree = tree, .tensors = c10::fmap(tensors, StoredTensor::of)}.encode();
    names = names_of_tensors(state.model);
    shards = state.shards;
    if (ranks.group.size() % shards != 0) {
      throw std::invalid_argument(
          format("the model is sharded over {} ranks, but the group has {}; save with all of them",
                 shards, ranks.group.size()));
    }
    const ShareFinder shares(state);
    for (std::size_t position = 0; position < names.size(); ++position) {
      is_cut.push_back(shares.of_tensor(tensors[position]).rows.has_value());
    }
  });
  attempt.throw_if_any_failed();

  const std::vector<RankIndex> all = c10::fmap(all_gather_text(ranks, index), RankIndex::decode);
  // Names add only blocks of rank 0, so all ranks agree on the order of the blocks that are sent.
  const StateLayout layout(all, own_rank == 0 ? names : std::vector<std::string>(), is_cut, shards);
  const auto on_rank_0 = [&](const auto& action) {
    if (own_rank == 0) {
      attempt.run(action);
    }
  };
  on_rank_0([&] {
    fs::create_directories(folder);
    DraftFile::remove_abandoned(folder);
    draft.emplace(folder / kFileName).write(layout.head);
  });
  for (const auto& [rank, position] : layout.blocks) {
    const StoredTensor& stored = all[rank].tensors[position];
    at::Tensor block = rank == own_rank ? StoredTensor::to_plain(tensors[position]) : at::Tensor();
    if (rank != 0) {
      block = broadcast_bytes(ranks, rank, rank == own_rank ? bytes_of(block) : "", stored.bytes());
    }
    on_rank_0([&] {
      block = block.cpu();
      if (checksum(bytes_of(block)) != stored.checksum) {
        throw std::invalid_argument("a tensor changed meanwhile; let no other thread train");
      }
      draft->write(bytes_of(block));
    });
  }
  on_rank_0([&] {
    draft->write(layout.tail);
    draft->commit();
  });
  attempt.throw_if_any_failed();
}

void load_state(const fs::path& folder, const Ranks& ranks,
                const std::function<RankState()>& present,
                const std::function<void(const RankState&)>& apply) {
  const c10::NoGradGuard no_grad;
  // Makes the model's device current, so that its generator is the one restored.
  const c10::DeviceGuard on_device(ranks.device);
  CollectiveAttempt attempt(ranks, format("cannot load the state in '{}'", folder.string()));
  LoadedState loaded;
  std::string identity;
  attempt.run([&] {
    const RankState now = present();
    std::error_code ignored;
    const fs::path file = fs::is_directory(folder, ignored) ? folder / kFileName : folder;
    if (!fs::is_regular_file(file, ignored)) {
      throw std::invalid_argument(format("there is no file '{}'", file.string()));
    }
    StateReader reader(file);
    identity = std::to_string(reader.identity());
    loaded = read_state(reader, now, ranks.group);
  });
  const std::vector<std::string> identities = all_gather_text(ranks, identity);
  attempt.throw_if_any_failed();
  attempt.run([&] {
    if (std::ranges::count(identities, identity) != std::ssize(identities)) {
      throw std::invalid_argument("the ranks see different files there; give all the same one");
    }
    apply(loaded.state);
    loaded.install_other_parameters();
    loaded.install_generators();
  });
  attempt.throw_if_any_failed();
}

}  // namespace refleet::detail
