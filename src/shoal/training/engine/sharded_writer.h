#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/hub/weights.h"
#include "shoal/training/zero/sharded_model.h"

namespace shoal::engine {

// One tensor of a file, and the shard that has this rank's part of it.
struct SavedTensor {
  std::string name;
  const zero::ParamShard* shard;
  zero::ModelState field;
  DType dtype;
  bool transposes = false;  // The file gets the transpose of this matrix, which must be small enough to hold.
};

// Tensors to be saved as STEM.safetensors, or as numbered files of at most `max_file_bytes` with an index.
struct TensorSet {
  std::string stem;
  std::vector<SavedTensor> tensors;
  int64_t max_file_bytes;
  hub::Metadata metadata;  // For the header of each file.

  // These follow `tensors`, and are copied from the files `source`.
  std::vector<std::string> copied;
  const hub::WeightFiles* source = nullptr;

  // The tensors' names, full shapes and dtypes.
  std::vector<hub::StoredTensor> headers() const;
};

// Writes full tensors from their shards. Each file is assigned to one rank, which gathers and writes it a
// chunk at a time. It is collective. When it returns, every file is on disk, and every rank has all the
// files' sizes and checksums.
std::vector<checkpoint::FileRecord> write_tensors(const zero::ShardedModel& model, const fs::path& folder,
                                                  std::span<const TensorSet> sets);

}  // namespace shoal::engine
