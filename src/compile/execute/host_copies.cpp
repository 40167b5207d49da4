#include "compile/execute/host_copies.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "interop/tensor/storages.h"

namespace refleet::detail {

HostCopies::~HostCopies() {
  try {
    finish();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, and its next use will say so.
  }
}

/// The first device other than the CPU that the op uses, or else the CPU.
c10::Device HostCopies::device_of(const Op& op) const {
  for (const Operand& operand : op.operands) {
    if (!operand.device.is_cpu()) {
      return operand.device;
    }
  }
  for (const ValueId value : op.made) {
    if (!program_.values[value].device.is_cpu()) {
      return program_.values[value].device;
    }
  }
  return c10::kCPU;
}

void HostCopies::before(const Op& op, std::span<const c10::Storage> storages) {
  // A write needs no wait for a copy that only reads: the storage is held, so it goes to a clone.
  std::erase_if(pending_, [&](const Copy& copy) {
    const bool is_needed =
        copy.is_filled && std::ranges::any_of(op.operands, [&](const Operand& operand) {
          return operand.ref.value != kNone &&
                 same_storage(storages[operand.ref.value], copy.pinned);
        });
    if (is_needed) {
      copy.end.synchronize();
    }
    return is_needed;
  });
}

void HostCopies::after(const Op& op, std::span<const c10::Storage> storages) {
  const auto note = [&](ValueId value, bool is_filled) {
    if (value == kNone || !program_.values[value].device.is_cpu()) {
      return;
    }
    if (const c10::Device device = device_of(op); !device.is_cpu() && is_pinned(storages[value])) {
      pending_.push_back(
          {.pinned = storages[value], .is_filled = is_filled, .end = c10::Event(device.type())});
      pending_.back().end.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    }
  };
  for (const Operand& operand : op.operands) {
    note(operand.ref.value, /*is_filled=*/false);
  }
  for (const ValueId value : op.made) {
    note(value, /*is_filled=*/true);
  }
}

void HostCopies::finish() {
  for (; !pending_.empty(); pending_.pop_back()) {
    pending_.back().end.synchronize();
  }
}

}  // namespace refleet::detail
