#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/core/layout/range.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/hub/weights.h"

// Moves tensors between safetensors files and LibTorch.
namespace shoal::checkpoint {

// Reads a range of the flattened tensor into host memory, in its stored dtype.
at::Tensor read_range(const hub::WeightFiles& files, const std::string& name, layout::Range range);

// Reads several ranges and concatenates them.
at::Tensor read_runs(const hub::WeightFiles& files, const std::string& name,
                     std::span<const layout::Range> runs);

// Writes one safetensors file in chunks, and computes its checksum on the way.
class TensorFileWriter {
 public:
  TensorFileWriter(const fs::path& folder, const hub::PlannedFile& plan, hub::Metadata metadata = {});

  // Appends the next values of the plan's tensors, converted to `dtype`.
  void append(const at::Tensor& values, DType dtype);

  // Appends a whole tensor of other files, as WeightFiles::unquantized describes it.
  void copy(const hub::WeightFiles& files, const std::string& name);

  // Returns once the file is on the disk.
  FileRecord finish();

 private:
  void write(std::span<const std::byte> bytes);

  File file_;
  Checksum checksum_;
};

void write_index_if_sharded(const fs::path& folder, const std::string& stem,
                            std::span<const hub::PlannedFile> plan);

}  // namespace shoal::checkpoint
