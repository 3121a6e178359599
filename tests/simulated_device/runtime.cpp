// The simulated device's memory, streams and counts.
#include <ATen/ATen.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/core/strings.h"
#include "simulated.h"

namespace shoal::simulated {
namespace {

// No process has memory at an address with this bit.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

// Never destroyed, since tensors may be freed while the process exits.
struct Books {
  static Books& get() {
    static auto* books = new Books;
    return *books;
  }

  std::mutex mutex;
  std::map<std::string, int64_t> counts;
  std::map<const void*, size_t> device_blocks, pinned_blocks;
  int64_t bytes = 0;
  int64_t peak = 0;
  int selected = 0;
};

void report_counts() {
  const std::optional<std::string> path = environment("SHOAL_SIMULATED_COUNTS");
  if (path) std::ofstream(*path, std::ios::app) << Json(Books::get().counts).dump() + "\n";
}

void* flip(const void* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBit);
}

class DeviceAllocator final : public c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, device()};
    count("allocations");
    void* block = c10::alloc_cpu(bytes);
    std::memset(block, 0xFF, bytes);  // NaN in every format, so that reading fresh memory shows.
    Books& books = Books::get();
    const std::scoped_lock lock(books.mutex);
    books.device_blocks[block] = bytes;
    books.bytes += static_cast<int64_t>(bytes);
    books.peak = std::max(books.peak, books.bytes);
    return {flip(block), block, release, device()};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to_host(to), to_host(from), bytes);
  }

  static void release(void* block) {
    Books& books = Books::get();
    const std::scoped_lock lock(books.mutex);
    books.bytes -= static_cast<int64_t>(books.device_blocks.extract(block).mapped());
    c10::free_cpu(block);
  }
};

class PinnedAllocator final : public c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(Books::get().mutex);
    Books::get().pinned_blocks[block] = bytes;
    return {block, block, release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static void release(void* block) {
    const std::scoped_lock lock(Books::get().mutex);
    Books::get().pinned_blocks.erase(block);
    c10::free_cpu(block);
  }
};

thread_local c10::StreamId current_stream = 0;

c10::Stream stream_numbered(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, device(), id); }

class Streams final : public c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return kDeviceType; }
  at::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  at::Device getDevice() const override { return device(); }
  at::Device exchangeDevice(at::Device /*which*/) const override { return device(); }
  void setDevice(at::Device /*which*/) const override {}
  void uncheckedSetDevice(at::Device /*which*/) const noexcept override {}

  c10::Stream getStream(at::Device /*which*/) const override { return stream_numbered(current_stream); }
  c10::Stream getDefaultStream(at::Device /*which*/) const override { return stream_numbered(0); }
  c10::Stream getStreamFromGlobalPool(at::Device /*which*/, bool /*urgent*/) const override {
    return stream_numbered(1);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_numbered(std::exchange(current_stream, stream.id()));
  }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { synchronize(); }

  void record(void** event, const c10::Stream& /*stream*/, at::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = &Books::get();
  }
  void block(void* /*event*/, const c10::Stream& stream) const override {
    count(stream.id() == 0 ? "waits of the main stream" : "waits of the side stream");
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { count("waits for a copy"); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(at::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
};

const bool kRegistered = [] {
  c10::register_privateuse1_backend("simulated");
  c10::SetAllocator(kDeviceType, new DeviceAllocator);
  c10::impl::DeviceGuardImplRegistrar(kDeviceType, new Streams);  // NOLINT(bugprone-unused-raii)
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return std::atexit(report_counts) == 0;
}();

}  // namespace

void select_device(int index) { Books::get().selected = index; }

at::Device device() { return {kDeviceType, static_cast<at::DeviceIndex>(Books::get().selected)}; }

void count(const std::string& what, int64_t amount) {
  const std::scoped_lock lock(Books::get().mutex);
  Books::get().counts[what] += amount;
}

void synchronize() { count("synchronizations"); }

int64_t peak_bytes() {
  const std::scoped_lock lock(Books::get().mutex);
  return Books::get().peak;
}

void* to_host(const void* address) {
  if (address == nullptr) return nullptr;
  ensure((reinterpret_cast<uintptr_t>(address) & kDeviceBit) != 0, "the device was given a host address");
  return flip(address);
}

at::Tensor host_view(const at::Tensor& tensor) {
  const at::TensorOptions options = at::dtype(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  return at::from_blob(to_host(tensor.data_ptr()), tensor.sizes(), tensor.strides(), options);
}

at::Tensor adopt(const at::Tensor& result) {
  at::Tensor copy = at::empty_like(result, result.options().device(device()));
  host_view(copy).copy_(result);
  return copy;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(Books::get().mutex);
  return Books::get().pinned_blocks.contains(address);
}

bool is_on_side_stream() { return current_stream != 0; }

}  // namespace shoal::simulated
