#include "interop/tensor/storages.h"

#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

namespace refleet::detail {
namespace {

TEST(SecondOwner, KeepsTheMemoryAndLeavesNothingBehindAtEachCall) {
  const at::Tensor tensor = at::arange(8, at::kByte);
  const c10::Storage first = second_owner_of(tensor.storage());
  const void* context = tensor.storage().data_ptr().get_context();
  const c10::Storage second = second_owner_of(tensor.storage());
  EXPECT_EQ(tensor.storage().data_ptr().get_context(), context);

  tensor.storage().set_data_ptr_noswap(c10::DataPtr());
  EXPECT_EQ(first.data(), second.data());
  EXPECT_TRUE(as_bytes(second).equal(at::arange(8, at::kByte)));
}

TEST(SecondOwner, GivesTheAllocatorsPointerBackWhenTheLastOneGoes) {
  const at::Tensor tensor = at::arange(8, at::kByte);
  const c10::DeleterFnPtr deleter = tensor.storage().data_ptr().get_deleter();
  c10::Storage first = second_owner_of(tensor.storage());
  c10::Storage second = second_owner_of(tensor.storage());
  first = {};
  EXPECT_NE(tensor.storage().data_ptr().get_deleter(), deleter);
  second = {};
  EXPECT_EQ(tensor.storage().data_ptr().get_deleter(), deleter);
  EXPECT_TRUE(tensor.equal(at::arange(8, at::kByte)));
}

}  // namespace
}  // namespace refleet::detail
