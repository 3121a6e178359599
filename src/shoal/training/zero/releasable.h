#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace shoal::zero {

// A flat tensor whose bytes can be given back and allocated again. Parameters and autograd hold views of it,
// so its storage object stays and only the pointer inside changes. Reading it while released throws.
class Releasable {
 public:
  // Starts allocated, with undefined contents, so that views can be made. `what` is for the error.
  Releasable(int64_t size, const at::TensorOptions& options, const std::string& what);

  const at::Tensor& tensor() const { return tensor_; }
  bool present() const { return present_; }

  // Neither does anything if it is already so. New contents are undefined.
  void allocate();
  void release();

 private:
  at::Tensor tensor_;
  std::string complaint_;
  bool present_ = true;
};

}  // namespace shoal::zero
