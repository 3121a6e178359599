// The simulated device as a vendor. By default it is like a recent NVIDIA GPU. With SHOAL_SIMULATED_BASIC
// set, it has no fast forms and no collectives of its own.
#include "shoal/backend/accelerator/vendor.h"

#include "shoal/backend/comm/device_backend.h"
#include "shoal/core/strings.h"
#include "simulated.h"
#include "support/host_gpu_kernels.h"

namespace shoal::simulated {
namespace {

using kernels::Array;
using kernels::Matrix;

bool is_basic() { return environment("SHOAL_SIMULATED_BASIC").has_value(); }

template <typename Value>
Value* host(Value* address) {
  return static_cast<Value*>(to_host(address));
}
Array host(Array array) { return {host(array.data), array.dtype}; }
Matrix host(const Matrix& matrix) {
  return {host(matrix.values), matrix.rows, matrix.columns, matrix.row_stride, matrix.column_stride};
}
kernels::KvLayer host(const kernels::KvLayer& cache) {
  return {host(cache.first_block), cache.block_stride, cache.num_kv_heads, cache.head_dim, cache.latent_dim};
}
kernels::QuantizedMatrix host(const kernels::QuantizedMatrix& matrix) {
  return {host(matrix.codes), host(matrix.scales), host(matrix.zeros), matrix.inputs, matrix.quant_config};
}

kernels::TokenPlaces host(const kernels::TokenPlaces& places) {
  return {host(places.positions), host(places.table_starts), host(places.tables)};
}
kernels::UpdateValues host(const kernels::UpdateValues& values) {
  return {host(values.master), {host(values.state[0]), host(values.state[1])}};
}

// The GPU kernels' own source, once every pointer has proved to be the device's.
class Kernels final : public kernels::GpuKernelSet {
  static const GpuKernelSet& launch(const char* name) {
    count(name);
    return testing::host_gpu_kernels();
  }

  void update(const kernels::Formula& formula, float gradient_scale,
              const kernels::UpdateArrays& arrays) const override {
    launch("update").update(
        formula, gradient_scale,
        {arrays.count, host(arrays.gradient), host(arrays.before), host(arrays.after), host(arrays.rounded)});
  }

  void rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out) const override {
    launch("rms_norm").rms_norm(host(x), host(weight), epsilon, host(out));
  }

  void rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                         const Matrix& x_gradient, float* weight_gradient) const override {
    launch("rms_norm_backward")
        .rms_norm_backward(host(x), host(weight), epsilon, host(out_gradient), host(x_gradient),
                           host(weight_gradient));
  }

  void rotate(const Matrix& x, const kernels::RotaryArguments& rotary, const Matrix& out) const override {
    kernels::RotaryArguments on_host = rotary;
    on_host.cos = host(rotary.cos);
    on_host.sin = host(rotary.sin);
    launch("rotate").rotate(host(x), on_host, host(out));
  }

  void gated_activation(kernels::Glu glu, int64_t size, Array gate, Array up, Array out) const override {
    launch("gated_activation").gated_activation(glu, size, host(gate), host(up), host(out));
  }

  void gated_activation_backward(kernels::Glu glu, int64_t size, Array gate, Array up, Array out_gradient,
                                 Array gate_gradient, Array up_gradient) const override {
    launch("gated_activation_backward")
        .gated_activation_backward(glu, size, host(gate), host(up), host(out_gradient), host(gate_gradient),
                                   host(up_gradient));
  }

  void add_squares(const float* values, int64_t size, double* sum) const override {
    launch("add_squares").add_squares(host(values), size, host(sum));
  }

  void store_in_cache(const Matrix& keys, const Matrix& values, const kernels::KvLayer& cache,
                      const kernels::TokenPlaces& places) const override {
    launch("store_in_cache").store_in_cache(host(keys), host(values), host(cache), host(places));
  }

  void attend_cached(const kernels::CachedAttention& given, const Matrix& out) const override {
    launch("attend_cached")
        .attend_cached({host(given.queries), host(given.cache), host(given.places), given.longest,
                        given.window, given.scale, host(given.key_bias), given.softcap, host(given.sinks)},
                       host(out));
  }

  void multiply_quantized(const Matrix& x, const kernels::QuantizedMatrix& weights, const int64_t* picks,
                          const Matrix& out) const override {
    launch("multiply_quantized").multiply_quantized(host(x), host(weights), host(picks), host(out));
  }

  void dequantize(const kernels::QuantizedMatrix& weights, const Matrix& out) const override {
    launch("dequantize").dequantize(host(weights), host(out));
  }
};

class Simulated final : public accelerator::Vendor {
  at::DeviceType device_type() const override { return kDeviceType; }
  std::vector<std::string> devices() const override { return {kDevices, "a simulated device"}; }
  void select(int index) override { select_device(index); }
  const kernels::GpuKernelSet& kernels() const override { return kernels_; }

  accelerator::DeviceCapabilities capabilities() const override {
    if (is_basic()) return {.dtypes = {DType::Fp32, DType::Fp16}};
    return {.mm_fp32_output = true, .flash_attention = true, .grouped_mm = true};
  }

  accelerator::DeviceMemory memory() const override {
    // By default too little for more than the smallest KV cache, which would otherwise take most of it.
    const int64_t bytes = std::stoll(environment("SHOAL_SIMULATED_MIB").value_or("256")) << 20;
    return {.total = bytes, .available = bytes, .peak = peak_bytes()};
  }

  Kernels kernels_;
};

// Like NCCL, it takes only the device's tensors, and they never cross to the host.
class Collectives final : public comm::Communicator {
 public:
  explicit Collectives(std::shared_ptr<Communicator> group) : group_(std::move(group)) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }

  void all_reduce(const at::Tensor& values, comm::Reduction reduction, std::string_view what) override {
    queue().all_reduce(host_view(values), reduction, what);
  }
  void all_gather(const at::Tensor& whole, const at::Tensor& part, std::string_view what) override {
    queue().all_gather(host_view(whole), host_view(part), what);
  }
  void reduce_scatter(const at::Tensor& part, const at::Tensor& whole, std::string_view what) override {
    queue().reduce_scatter(host_view(part), host_view(whole), what);
  }
  void all_to_all(const at::Tensor& received, std::span<const int64_t> receive_counts, const at::Tensor& sent,
                  std::span<const int64_t> send_counts, std::string_view what) override {
    queue().all_to_all(host_view(received), receive_counts, host_view(sent), send_counts, what);
  }
  void broadcast(const at::Tensor& values, int root, std::string_view what) override {
    queue().broadcast(host_view(values), root, what);
  }
  void barrier(std::string_view what) override { group_->barrier(what); }
  void await(int root, std::string_view what) override { group_->await(root, what); }
  std::shared_ptr<Communicator> split(int color, std::string_view what) override {
    return std::make_shared<Collectives>(group_->split(color, what));
  }

 private:
  Communicator& queue() {
    count(is_on_side_stream() ? "collectives on the side stream" : "collectives on the main stream");
    return *group_;
  }

  std::shared_ptr<Communicator> group_;
};

class Backend final : public comm::DeviceBackend {
  std::string name() const override { return "simulated collectives"; }

  std::shared_ptr<comm::Communicator> join(const RankInfo& /*rank*/, at::Device /*device*/,
                                           const comm::Timeouts& /*timeouts*/,
                                           const JoinOnHosts& join_on_hosts) const override {
    return std::make_shared<Collectives>(join_on_hosts());
  }
};

}  // namespace
}  // namespace shoal::simulated

extern "C" shoal::accelerator::Vendor* shoal_vendor() {
  static shoal::simulated::Simulated vendor;
  return &vendor;
}

extern "C" const shoal::comm::DeviceBackend* shoal_device_backend() {
  static const shoal::simulated::Backend backend;
  return shoal::simulated::is_basic() ? nullptr : &backend;
}
