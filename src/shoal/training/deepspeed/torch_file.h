#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/core/dtype.h"
#include "shoal/core/layout/range.h"
#include "shoal/training/deepspeed/value.h"
#include "shoal/training/deepspeed/zip.h"

namespace shoal::deepspeed {

// Consecutive elements in a file. It keeps no file open, since a checkpoint may have thousands.
struct Extent {
  std::shared_ptr<const ZipMember> member;
  DType dtype;
  layout::Range range;  // Within the member.

  // Returns the part of `wanted` that this extent covers. `wanted` counts from the extent's start.
  Extent part(layout::Range wanted) const;

  at::Tensor read() const;
};

struct Shape {
  std::vector<int64_t> sizes;
  int64_t elements = 1;
};

// Reads a torch.Size or a tuple.
Shape read_shape(const Value& value);

// A file that torch.save wrote. Opening it reads the pickle, and none of the tensors.
class TorchFile {
 public:
  struct Tensor {
    Shape shape;
    Extent extent;
  };

  explicit TorchFile(const fs::path& path);

  const Value& root() const { return root_; }

  // `value` must be a contiguous tensor of this file, in fp32, fp16 or bf16.
  Tensor tensor(const Value& value) const;

 private:
  Extent storage(const Value& reference) const;

  ZipMembers members_;
  Pickle pickle_;
  Value root_;
};

}  // namespace shoal::deepspeed
