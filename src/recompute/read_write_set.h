// Records which older tensors a recomputed region reads and writes. With that, a replay can see
// buffers as the first run did, leave them as it found them, and notice a changed weight.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "interop/dispatch/op_callback.h"
#include "interop/tensor/storage_watch.h"
#include "interop/tensor/storages.h"
#include "interop/tensor/used_streams.h"
#include "recompute/replay_context.h"

namespace refleet::detail {

class ReadWriteSet final : public OpListener {
 public:
  /// A storage from before the region.
  struct External {
    WeakStorage storage;
    c10::VariableVersion version_counter;
    std::uint32_t version = 0;
    c10::ScalarType dtype = c10::kByte;
    c10::DimVector sizes;
    /// Covers every tensor of it that an op was given.
    ByteRange bytes;
    bool is_input = false;
    /// Whether an op read it before any wrote it.
    bool is_read = false;
    bool is_written = false;
    /// Whether the first op to use it replaced all of its contents.
    bool is_overwritten = false;
    /// Its contents before the first write.
    c10::Storage original;
    std::shared_ptr<StorageWatch> watch;
  };

  /// A first run passes `context`: the set then adds the generators that ops use to it, and copies
  /// what they overwrite. A replay passes null.
  ReadWriteSet(const std::vector<at::Tensor>& inputs, ReplayContext* context);

  void before_op(const ObservedCall& call) override;
  void after_op(std::span<const c10::IValue> results) override;
  void after_write(const c10::StorageImpl* storage) override;
  void before_hidden_rng_use() override { has_hidden_draws_ = true; }
  void before_compiled_code() override { has_compiled_code_ = true; }
  /// Marks a tensor that no observed op returned as made inside, unless an op has read it already.
  void note_made(const at::Tensor& tensor);
  /// Call with each tensor that autograd saves.
  void note_saved(const at::Tensor& tensor);
  /// Frees what only the run itself needed.
  void finish();

  /// Starts to watch what the region only read, for writes that no version counter shows.
  void start_watching();
  /// Stops that, so that a replay's kernels cost no checksums. Returns those that were written,
  /// each with a new watch.
  [[nodiscard]] std::vector<External> stop_watching();

  /// The input's contents before the region wrote it, or null.
  [[nodiscard]] c10::Storage original_of(const at::Tensor& input) const;
  /// Whether a saved tensor is written after the last is saved, so that a replay cannot stop there.
  [[nodiscard]] bool writes_after_last_save() const { return writes_after_last_save_; }
  [[nodiscard]] const std::vector<External>& externals() const { return externals_; }
  [[nodiscard]] const UsedStreams& streams() const { return streams_; }
  [[nodiscard]] bool has_hidden_draws() const { return has_hidden_draws_; }

  /// The type of a tensor that the region only read, and that has been written since.
  [[nodiscard]] std::optional<std::string> overwritten() const;
  /// The sizes of a buffer that the region resized, which cannot be rewound.
  [[nodiscard]] const std::optional<std::string>& resized() const { return resized_; }
  /// The type of a tensor that the replay did not read, having read another of that type instead.
  [[nodiscard]] std::optional<std::string> replaced_in(const ReadWriteSet& replay) const;
  /// The type of a tensor that the first run wrote before it read it, and the replay did not.
  [[nodiscard]] std::optional<std::string> left_unwritten_by(const ReadWriteSet& replay) const;
  /// The type of one of these that this replay has used as it found it. A workspace that a kernel
  /// fills in every run is not such a tensor.
  [[nodiscard]] std::optional<std::string> used_unchanged(
      const std::vector<External>& written) const;

 private:
  static constexpr int kMadeInside = -1;

  /// A write to a whole storage. If its version is then set back, it was a *refill*: the way in
  /// which FSDP puts the same contents into a weight that it had freed.
  struct Overwrite {
    [[nodiscard]] bool is_refill() const { return version_counter.current_version() == version; }

    c10::VariableVersion version_counter;
    std::uint32_t version = 0;
  };

  External* find_or_add(const at::Tensor& tensor);
  [[nodiscard]] const External* find(const WeakStorage& storage) const;
  void forbid_freed(const at::Tensor& tensor, const ObservedCall& call);
  void note_write(const at::Tensor& tensor, const ObservedCall& call, int position);
  void forget_refills();
  [[nodiscard]] bool has_refills() const;
  void note_devices(std::span<const c10::IValue> arguments);

  ReplayContext* context_;
  std::vector<External> externals_;
  /// Into `externals_`, or kMadeInside. Our weak references keep externals' addresses from reuse.
  ska::flat_hash_map<const c10::StorageImpl*, int> indices_;
  ska::flat_hash_set<const c10::StorageImpl*> saved_;
  /// The storages that a first run has made; after finish(), only those that have outlived it.
  std::vector<WeakStorage> made_;
  /// The running op's external arguments, with their numbers of elements before it.
  std::vector<std::pair<at::Tensor, std::int64_t>> in_op_;
  /// Those of a replay's running op whose storages have been freed.
  std::vector<c10::Storage> forbidden_;
  std::vector<Overwrite> overwrites_;
  /// Those of them that a first run holds an original for, with indices into `externals_`.
  std::vector<std::pair<Overwrite, std::size_t>> copied_overwrites_;
  std::optional<std::string> resized_;
  UsedStreams streams_;
  bool writes_after_last_save_ = false;
  bool has_hidden_draws_ = false;
  bool has_compiled_code_ = false;
  bool had_refills_ = false;
};

}  // namespace refleet::detail
