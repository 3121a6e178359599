#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/core/dtype.h"
#include "shoal/core/layout/range.h"
#include "shoal/io/hub/torch/tensors.h"

namespace shoal::deepspeed {

using hub::Node;
using hub::Shape;
using hub::Value;
using hub::ZipMember;

// Consecutive elements in a file. It keeps no file open, since a checkpoint may have thousands.
struct Extent {
  std::shared_ptr<const ZipMember> member;
  DType dtype;
  layout::Range range;  // Within the member.

  // Returns the part of `wanted` that this extent covers. `wanted` counts from the extent's start.
  Extent part(layout::Range wanted) const;

  at::Tensor read() const;
};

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
  hub::ZipMembers members_;
  hub::Pickle pickle_;
  Value root_;
};

}  // namespace shoal::deepspeed
