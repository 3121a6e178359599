#include "shoal/accelerator/device.h"

#include <ATen/Parallel.h>

#include <atomic>

#include "shoal/accelerator/host_arena.h"
#include "shoal/base/strings.h"

namespace shoal::accelerator {
namespace {

std::atomic<bool>& plain_forms_forced() {
  static std::atomic<bool> forced = [] {
    const std::string choice = environment("SHOAL_KERNELS").value_or("tuned");
    require(choice == "plain" || choice == "tuned", "SHOAL_KERNELS is \"", choice, "\"; use plain or tuned");
    return choice == "plain";
  }();
  return forced;
}

at::Device choose_device() {
  const char* variable = environment("SHOAL_ACCELERATOR") ? "SHOAL_ACCELERATOR" : "DS_ACCELERATOR";
  const std::string choice = environment(variable).value_or("cpu");
  require(to_lower(choice) == "cpu", variable, " is \"", choice,
          "\", but only the CPU is supported; set it to cpu");
  return at::kCPU;
}

}  // namespace

at::Device device() {
  static const at::Device chosen = choose_device();
  return chosen;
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

bool has_cpu_kernels(const at::Tensor& tensor) { return tensor.is_cpu() && !plain_forms_forced(); }

void force_plain_forms(bool forced) { plain_forms_forced() = forced; }

void configure_process(int threads) {
  device();
  plain_forms_forced();
  at::set_num_threads(threads);
  use_host_arena();
}

}  // namespace shoal::accelerator
