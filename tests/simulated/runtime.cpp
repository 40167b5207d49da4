// Registers the device with torch: its name, allocators, streams, events and generators.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

#include "simulated/allocator.h"
#include "simulated/generator.h"
#include "simulated/pinned.h"
#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

c10::Stream stream_of(c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, kDevice, id);
}

/// The device makes progress while the host polls, or a loop that polls would never end.
bool poll(const Mark& mark) {
  const bool was_reached = is_reached(mark);
  advance_to(mark);
  return was_reached;
}

/// An event is a Mark, or null until it is recorded.
Mark mark_of(void* event) {
  return event == nullptr ? Mark{} : *static_cast<Mark*>(event);
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return c10::kPrivateUse1; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  [[nodiscard]] c10::Device getDevice() const override { return kDevice; }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "there is one simulated device, and no ", device);
  }

  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const override {
    return stream_of(current_stream());
  }

  [[nodiscard]] c10::Stream getDefaultStream(c10::Device /*device*/) const override {
    return stream_of(0);
  }

  [[nodiscard]] c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream_of(new_stream());
  }

  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device /*device*/,
                                                    bool /*is_urgent*/) const override {
    return stream_of(new_stream());
  }

  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(std::exchange(current_stream(), stream.id()));
  }

  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    return poll(end_of(stream.id()));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for(end_of(stream.id()));
  }

  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { wait_for_all_streams(); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator().recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(std::exchange(*event, new Mark(end_of(stream.id()))), device);
  }

  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Mark*>(event);
  }

  void block(void* event, const c10::Stream& stream) const override {
    simulated::block(stream.id(), mark_of(event));
  }

  bool queryEvent(void* event) const override { return poll(mark_of(event)); }
  void synchronizeEvent(void* event) const override { wait_for(mark_of(event)); }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    TORCH_CHECK(is_reached(mark_of(start)) && is_reached(mark_of(end)),
                "Both events must be completed before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(mark_of(end).time - mark_of(start).time)
        .count();
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return 1; }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return kDevice; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_; }

  [[nodiscard]] const at::Generator& getDefaultGenerator(
      c10::DeviceIndex /*device*/) const override {
    return default_device_generator();
  }

  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return new_generator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    resize_storage(storage, bytes);
  }

 private:
  c10::Allocator& pinned_ = pinned_allocator();
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): loading the library registers it
[[maybe_unused]] const bool is_registered = [] {
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(c10::kPrivateUse1, &device_allocator());
  c10::impl::registerDeviceGuard(c10::kPrivateUse1, std::make_unique<Guard>().release());
  at::RegisterPrivateUse1HooksInterface(std::make_unique<Hooks>().release());
  return true;
}();

}  // namespace
}  // namespace refleet::simulated
