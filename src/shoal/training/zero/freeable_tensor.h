#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace shoal::zero {

// A flat tensor whose memory can be freed and allocated again, as FSDP2 does with unsharded parameters.
// Parameters and autograd hold views of it, so the storage object stays and only its data pointer changes.
// Reading a freed tensor throws.
class FreeableTensor {
 public:
  // It starts allocated but uninitialized, so that views can be made. `what` names it in that error.
  FreeableTensor(int64_t size, const at::TensorOptions& options, const std::string& what);

  const at::Tensor& tensor() const { return tensor_; }

  // Both are idempotent. Newly allocated memory is uninitialized.
  void alloc_storage();
  void free_storage();

 private:
  at::Tensor tensor_;
  std::string error_message_;
  bool allocated_ = true;
};

}  // namespace shoal::zero
