#include "interop/tensor/storage_watch.h"

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "interop/tensor/data_access_hook.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

/// Stands in for a watched storage's allocator, which is all that a resize calls. Comparing
/// addresses is not enough: a storage that is emptied and grown again often gets its old block.
class ResizeObserver final : public c10::Allocator {
 public:
  explicit ResizeObserver(c10::Allocator* own) : inner(own) {}

  c10::DataPtr allocate(std::size_t size) override;
  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return inner->is_simple_data_ptr(data);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }
  void copy_data(void* target, const void* source, std::size_t count) const override {
    inner->copy_data(target, source, count);
  }

  c10::Allocator* const inner;
};

class WatchRegistry final : public DataAccessHook {
 public:
  /// Never destroyed: storages may keep its allocators, and be written during exit.
  static WatchRegistry& instance() {
    static const auto& registry = *new std::shared_ptr<WatchRegistry>([] {
      auto made = std::make_shared<WatchRegistry>();
      set_global_data_access_hook(made, /*listens=*/true);
      return made;
    }());
    return *registry;
  }

  void before_raw_access(c10::StorageImpl& storage) override {
    StorageWatch::before_write(storage);
  }

  [[nodiscard]] std::shared_ptr<StorageWatch::Block> block_at(const void* address) const {
    const auto found = blocks.find(address);
    return found == blocks.end() ? nullptr : found->second.lock();
  }
  [[nodiscard]] std::shared_ptr<StorageWatch::Block> block_of(c10::StorageImpl& storage) const;

  /// Also guards the blocks' fields. A block may be destroyed while it is held.
  std::recursive_mutex mutex;
  std::unordered_map<const void*, std::weak_ptr<StorageWatch::Block>> blocks;
  std::map<c10::Allocator*, ResizeObserver> observers;
};

}  // namespace

/// A storage with the memory that it had at one time. Its watches share it.
struct StorageWatch::Block {
  explicit Block(const c10::Storage& watched)
      : storage(watched.getWeakStorageImpl()),
        address(block_address(impl())),
        size(watched.nbytes()) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): it only clears fields
  ~Block() {
    WatchRegistry& registry = WatchRegistry::instance();
    const std::scoped_lock lock(registry.mutex);
    if (!registry.block_at(address)) {
      registry.blocks.erase(address);
    }
    if (storage.expired()) {
      return;
    }
    if (const std::shared_ptr<Block> successor = registry.block_of(impl())) {
      successor->owns_hook = successor->owns_hook || owns_hook;
      return;
    }
    if (const auto* observer = dynamic_cast<ResizeObserver*>(impl().allocator())) {
      impl().set_allocator(observer->inner);
    }
    if (owns_hook) {
      disable_data_access_hook(impl());
    }
  }

  /// The weak pointer keeps the object, though not its data.
  [[nodiscard]] c10::StorageImpl& impl() const { return *storage._unsafe_get_target(); }
  [[nodiscard]] bool is_resized() const {
    return is_reused || block_address(impl()) != address || impl().nbytes() != size;
  }

  WeakStorage storage;
  const void* address;
  std::size_t size;
  std::atomic<bool> is_reused = false;
  /// False if the storage had its hook already, from the eager budget.
  bool owns_hook = false;
  /// The watches that wait for an access.
  std::map<ByteRange, std::weak_ptr<StorageWatch>> waiting;
};

namespace {

std::shared_ptr<StorageWatch::Block> WatchRegistry::block_of(c10::StorageImpl& storage) const {
  std::shared_ptr<StorageWatch::Block> block = block_at(block_address(storage));
  return block && &block->impl() == &storage && !block->is_resized() ? block : nullptr;
}

c10::DataPtr ResizeObserver::allocate(std::size_t size) {
  c10::DataPtr data = inner->allocate(size);
  WatchRegistry& registry = WatchRegistry::instance();
  const std::scoped_lock lock(registry.mutex);
  if (const auto block = registry.block_at(data.get())) {
    block->is_reused = true;
  }
  return data;
}

}  // namespace

StorageWatch::StorageWatch(std::shared_ptr<Block> block, ByteRange bytes)
    : block_(std::move(block)), bytes_(bytes) {}

std::shared_ptr<StorageWatch> StorageWatch::start(const c10::Storage& storage, ByteRange bytes) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (bytes.begin >= bytes.end || std::cmp_greater(bytes.end, impl.nbytes()) ||
      block_address(impl) == nullptr) {
    return nullptr;
  }
  WatchRegistry& registry = WatchRegistry::instance();
  std::unique_lock lock(registry.mutex);
  std::shared_ptr<Block> block = registry.block_of(impl);
  block = block ? block : std::make_shared<Block>(storage);
  // Memory that cannot be resized may have another owner, such as NumPy, which writes unannounced.
  if (impl.resizable()) {
    // The registry has one block for each address, so the earlier one would miss getting it back.
    if (const auto earlier = registry.block_at(block->address); earlier && earlier != block) {
      earlier->is_reused = true;
    }
    registry.blocks[block->address] = block;
    // A storage has no allocator after share_memory_(), and torch tests for that.
    c10::Allocator* const own = impl.allocator();
    if (own != nullptr && dynamic_cast<ResizeObserver*>(own) == nullptr) {
      impl.set_allocator(&registry.observers.try_emplace(own, own).first->second);
    }
    const bool had_hook = has_data_access_hook(impl);
    if (supports_data_access_hooks() && enable_data_access_hook(impl)) {
      block->owns_hook = block->owns_hook || !had_hook;
      std::shared_ptr<StorageWatch> watch = block->waiting[bytes].lock();
      block->waiting[bytes] = watch = watch ? watch : std::make_shared<StorageWatch>(block, bytes);
      return watch;
    }
  }
  lock.unlock();
  auto watch = std::make_shared<StorageWatch>(std::move(block), bytes);
  // On a device, a checksum of every weight would make the host wait many times in each step.
  if (!impl.resizable() || impl.device_type() == c10::kCPU) {
    watch->take_checksum(impl);
  }
  return watch;
}

void StorageWatch::before_write(c10::StorageImpl& storage) {
  WatchRegistry& registry = WatchRegistry::instance();
  std::unique_lock lock(registry.mutex);
  const std::shared_ptr<Block> block = registry.block_of(storage);
  if (!block) {
    return;
  }
  const auto waiting = std::exchange(block->waiting, {});
  lock.unlock();
  for (const auto& [bytes, weak] : waiting) {
    if (const std::shared_ptr<StorageWatch> watch = weak.lock()) {
      watch->take_checksum(storage);
    }
  }
}

void StorageWatch::take_checksum(c10::StorageImpl& storage) {
  checksum_ = checksum_of(storage, bytes_);
  has_checksum_ = true;
}

bool StorageWatch::is_resized() const {
  return !block_->storage.expired() && block_->is_resized();
}

StorageWatch::Change StorageWatch::change() const {
  const c10::Storage storage =
      has_checksum_ ? c10::Storage(block_->storage.lock()) : c10::Storage();
  if (storage && std::cmp_less_equal(bytes_.end, storage.nbytes())) {
    return checksum_of(block_->impl(), bytes_) == checksum_ ? Change::kNone : Change::kWritten;
  }
  return is_resized() ? Change::kResized : Change::kNone;
}

}  // namespace refleet::detail
