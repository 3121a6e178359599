#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::interop {

// A small tensor that changes whenever the bytes of `values` do, and so finds edits that autograd's version
// counter misses, such as those through `.data`, NumPy or a collective. It reads each byte once on a CPU.
at::Tensor fingerprint(const at::Tensor& values);

// One of the caller's weights that stays whole, inside a flat buffer of the engine.
//
// In plain torch, `p.data = other` leaves earlier aliases of `p` with the old values, and makes `other` an
// alias. To do the same, the parameter has a storage object of its own that points into the buffer. All its
// aliases share that object, so changing its pointer moves them together.
class ResidentWeight {
 public:
  // `parameter` is a view of the flat buffer, and gets its own storage object for the same memory.
  explicit ResidentWeight(const at::Tensor& parameter);

  bool is_data_of(const at::Tensor& parameter) const;

  // Copies the parameter's new data, which has the weight's shape and dtype, into the buffer, and points the
  // parameter there again.
  void take_data_of(const at::Tensor& parameter);

 private:
  void bind(const at::Tensor& parameter, at::Storage storage);

  at::Tensor values_;  // The weight's part of the flat buffer.
  at::Storage storage_;
};

}  // namespace shoal::interop
