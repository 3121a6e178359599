#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/io/checkpoint/checksum.h"
#include "shoal/io/hub/safetensors.h"
#include "shoal/training/zero/sharded_model.h"

namespace shoal::engine {

struct SavedTensor {
  std::string name;
  const zero::ParamShard* shard;
  zero::ModelState field;
  DType dtype;
};

// STEM.safetensors, or numbered files of at most `max_file_bytes` with an index.
struct TensorSet {
  std::string stem;
  std::vector<SavedTensor> tensors;
  int64_t max_file_bytes;
  hub::Metadata metadata;  // For the header of each file.
};

// Writes whole tensors from their pieces. The files are dealt to the ranks, which collect and write them a
// chunk at a time. Collective; when it returns, every file is on the disk, and every rank has the records of
// all.
std::vector<checkpoint::FileRecord> write_tensors(const zero::ShardedModel& model, const fs::path& folder,
                                                  std::span<const TensorSet> sets);

}  // namespace shoal::engine
