#include "shoal/backend/accelerator/device.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

#include "shoal/backend/accelerator/detection.h"
#include "shoal/backend/accelerator/host_arena.h"
#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/strings.h"

namespace shoal::accelerator {
namespace {

std::atomic<bool>& plain_forms_forced() {
  static std::atomic<bool> forced = [] {
    const std::string choice = environment("SHOAL_KERNELS").value_or("tuned");
    const std::vector<std::string> sets = kernels::instruction_sets();
    const std::string word = to_lower(choice);
    if (const auto set = std::ranges::find(sets, word, to_lower); set != sets.end()) {
      kernels::force_instruction_set(*set);
    } else {
      require(word == "plain" || word == "tuned", "SHOAL_KERNELS is \"", choice,
              "\"; use plain, tuned, or one of this CPU's instruction sets: ", join(sets));
    }
    return word == "plain";
  }();
  return forced;
}

struct Gpu {
  LoadedVendor loaded;
  at::Device device;
  DeviceCapabilities capabilities;
};

Gpu open_gpu(const std::string& kind) {
  const LoadedVendor loaded = load_vendor(kind);
  const int index = gpu_index(static_cast<int>(loaded.devices.size()));
  loaded.vendor.select(index);
  return {loaded,
          {loaded.vendor.device_type(), static_cast<at::DeviceIndex>(index)},
          loaded.vendor.capabilities()};
}

const std::optional<Gpu>& gpu() {
  static const std::optional<Gpu> opened = []() -> std::optional<Gpu> {
    const Choice choice = choose_kind();
    if (choice.kind == "cpu") return std::nullopt;
    try {
      return open_gpu(choice.kind);
    } catch (const InputError& error) {
      reject("cannot use ", choice.kind, ", which was chosen because ", choice.reason, ": ", error.what(),
             ". To run on the CPU instead, set SHOAL_ACCELERATOR=cpu");
    }
  }();
  return opened;
}

// Keeps matmul accumulation in fp32, as on the CPU. The environment can enable TF32, and cuBLAS allows 16-bit
// reductions by default.
void disable_reduced_precision_matmul(const std::string& kind) {
  at::Context& torch = at::globalContext();
  if (kind == "xpu") torch.setAllowTF32OneDNN(false);
  if (kind != "cuda") return;
  torch.setAllowTF32CuBLAS(false);
  torch.setAllowFP16ReductionCuBLAS(false);
  torch.setAllowBF16ReductionCuBLAS(false);
}

}  // namespace

at::Device device() { return gpu() ? gpu()->device : at::kCPU; }

std::string describe_device() {
  return gpu() ? concat(device(), " (", gpu()->loaded.devices[device().index()], ")") : "cpu";
}

const Module* vendor_module() { return gpu() ? &gpu()->loaded.module : nullptr; }

std::optional<DeviceMemory> device_memory() {
  return gpu() ? std::optional(gpu()->loaded.vendor.memory()) : std::nullopt;
}

at::Tensor pinned_bytes(int64_t count) { return gpu()->loaded.vendor.pinned_bytes(count); }

void require_support(DType dtype) {
  if (!gpu() || std::ranges::count(gpu()->capabilities.dtypes, dtype) == 1) return;
  reject(describe_device(), " cannot compute in ", name_of(dtype), "; pass --dtype ",
         name_of(gpu()->capabilities.dtypes.back()));
}

at::ScalarType scalar_type(DType dtype) {
  return dtype == DType::Fp32 ? at::kFloat : (dtype == DType::Fp16 ? at::kHalf : at::kBFloat16);
}

DType dtype_of(const at::Tensor& tensor) {
  for (const DType dtype : {DType::Fp32, DType::Fp16, DType::Bf16}) {
    if (tensor.scalar_type() == scalar_type(dtype)) return dtype;
  }
  fail("expected fp32, fp16 or bf16 values, not ", tensor.scalar_type());
}

at::TensorOptions options(DType dtype) { return at::device(device()).dtype(scalar_type(dtype)); }

at::Tensor upload(const at::Tensor& values) {
  if (!gpu()) return values;
  // The pinned allocator keeps the block from reuse until the copy is done.
  const at::Tensor pinned = at::empty(values.sizes(), values.options().pinned_memory(true)).copy_(values);
  return pinned.to(device(), values.scalar_type(), /*non_blocking=*/true);
}

const kernels::KernelSet* kernels_for(const at::Tensor& tensor) {
  static const kernels::CpuKernels cpu;
  if (!tensor.is_cpu()) return gpu_kernels();
  return plain_forms_forced() ? nullptr : &cpu;
}

const DeviceCapabilities* capabilities_for(const at::Tensor& tensor) {
  return tensor.is_cpu() || plain_forms_forced() ? nullptr : &gpu()->capabilities;
}

const kernels::GpuKernelSet* gpu_kernels() {
  return gpu() && !plain_forms_forced() ? &gpu()->loaded.vendor.kernels() : nullptr;
}

bool has_cpu_kernels(const at::Tensor& tensor) { return tensor.is_cpu() && !plain_forms_forced(); }

void force_plain_forms(bool forced) { plain_forms_forced() = forced; }

void configure_process(int threads) {
  disable_reduced_precision_matmul(choose_kind().kind);
  plain_forms_forced();
  at::set_num_threads(threads);
  use_host_arena();
}

}  // namespace shoal::accelerator
