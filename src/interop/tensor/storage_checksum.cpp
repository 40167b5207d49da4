#include "interop/tensor/storage_checksum.h"

#include <ATen/Parallel.h>
#include <c10/util/hash.h>

#include <string_view>
#include <vector>

#include "base/checksum.h"
#include "interop/dispatch/dispatch_mode.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

/// On all threads, since weights that are mapped from a file get checksums in every step.
std::size_t hash_of_host_bytes(const void* data, std::size_t size) {
  constexpr std::size_t kPieceBytes = 256 << 10;
  const std::string_view bytes(static_cast<const char*>(data), size);
  std::vector<std::uint64_t> pieces((size + kPieceBytes - 1) / kPieceBytes);
  at::parallel_for(0, std::ssize(pieces), 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t piece = first; piece < end; ++piece) {
      pieces[piece] = checksum(bytes.substr(piece * kPieceBytes, kPieceBytes));
    }
  });
  return c10::get_hash(pieces);
}

}  // namespace

std::size_t checksum_of(c10::StorageImpl& storage, ByteRange range) {
  if (storage.device_type() == c10::kCPU) {
    return hash_of_host_bytes(block_address(storage) + range.begin, range.end - range.begin);
  }
  // A device first adds up rows of words, so that little is copied to the host.
  constexpr std::int64_t kWordBytes = 8;
  constexpr std::int64_t kRowWords = 4093;
  const UnobservedScope unobserved;
  const c10::Storage owned(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
  const auto hash = [](const at::Tensor& tensor) {
    const at::Tensor copy = tensor.cpu();
    return hash_of_host_bytes(copy.const_data_ptr(), copy.nbytes());
  };
  const std::int64_t first_word = (range.begin + kWordBytes - 1) / kWordBytes;
  const std::int64_t rows = ((range.end / kWordBytes) - first_word) / kRowWords;
  const at::Tensor bytes = as_bytes(owned);
  if (rows == 0) {
    return hash(bytes.slice(0, range.begin, range.end));
  }
  const at::Tensor words = make_tensor(owned, {.dtype = c10::kLong,
                                               .sizes = {rows, kRowWords},
                                               .strides = {kRowWords, 1},
                                               .offset = first_word});
  const std::int64_t rest = (first_word + (rows * kRowWords)) * kWordBytes;
  return c10::get_hash(hash(bytes.slice(0, range.begin, first_word * kWordBytes)),
                       hash(words.sum(0)), hash(bytes.slice(0, rest, range.end)));
}

}  // namespace refleet::detail
