#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <gtest/gtest.h>

namespace refleet::detail {
namespace {

TEST(MaskPacking, LosesNothingAtAnyLength) {
  c10::Dispatcher& ops = c10::Dispatcher::singleton();
  const auto pack =
      ops.findSchemaOrThrow("refleet::pack_mask", "").typed<at::Tensor(const at::Tensor&)>();
  const auto unpack = ops.findSchemaOrThrow("refleet::unpack_mask", "")
                          .typed<at::Tensor(const at::Tensor&, std::int64_t, std::int64_t)>();
  at::manual_seed(0);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    for (const std::int64_t length : {0, 1, 31, 1024, 1025, 300'001}) {
      for (const double share : {0.0, 0.7, 1.0}) {
        const at::Tensor mask = at::empty({length}, dtype).bernoulli_(share).div_(0.7);
        const at::Tensor packed = pack.call(mask);
        EXPECT_LE(packed.nbytes(), (length / 8) + 300);
        for (const std::int64_t first : {std::int64_t{0}, length / 3}) {
          EXPECT_TRUE(unpack.call(packed, first, length - first).equal(mask.slice(0, first)))
              << dtype << " " << length;
        }
      }
    }
  }
}

}  // namespace
}  // namespace refleet::detail
