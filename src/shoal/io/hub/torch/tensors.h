#pragma once

#include "shoal/io/hub/strided.h"
#include "shoal/io/hub/torch/value.h"
#include "shoal/io/hub/torch/zip.h"

// Reads the tensors that torch.save writes. Nothing in a file is ever run.
namespace shoal::hub {

struct Shape {
  std::vector<int64_t> sizes;
  int64_t elements = 1;
};

// Reads a torch.Size or a tuple.
Shape read_shape(const Value& value);

// A tensor as a pickle describes it. Its bounds are yet to be checked against its storage.
struct PickledTensor {
  explicit PickledTensor(const Value& value);

  bool is_contiguous() const;

  std::string storage;  // The key of its storage, which other tensors may share.
  StoredTensor tensor;  // It has no name.
  StridedView view;
};

// The archive's pickle, after checking that its numbers are in this machine's byte order.
std::string read_pickle(const fs::path& archive, const ZipMembers& members);

// Opens a file that holds a dict of tensors, such as pytorch_model.bin, in the zip format or the one from
// before torch 1.6.
TensorSources open_state_dict(const fs::path& path);

}  // namespace shoal::hub
