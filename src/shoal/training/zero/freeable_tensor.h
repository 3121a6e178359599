#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace shoal::zero {

// A flat tensor whose bytes can be given back and allocated again. Parameters and autograd hold views of it,
// so its storage object stays and only the pointer inside changes. Reading it while released throws.
class FreeableTensor {
 public:
  // Starts allocated, with undefined contents, so that views can be made. `what` is for the error.
  FreeableTensor(int64_t size, const at::TensorOptions& options, const std::string& what);

  const at::Tensor& tensor() const { return tensor_; }
  bool is_allocated() const { return allocated_; }

  // Neither does anything if it is already so. New contents are undefined.
  void alloc_storage();
  void free_storage();

 private:
  at::Tensor tensor_;
  std::string error_message_;
  bool allocated_ = true;
};

}  // namespace shoal::zero
