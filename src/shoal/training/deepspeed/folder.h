#pragma once

#include <optional>
#include <string>

#include "shoal/core/file.h"

namespace shoal::deepspeed {

// The advice for a checkpoint whose weights are usable but whose optimizer state is not.
inline constexpr const char* kWeightsOnlyRemedy =
    "; to train from its weights alone, make a model folder of them with DeepSpeed and give that as --model";

// Whether this folder itself holds a DeepSpeed checkpoint's files.
bool is_tag(const fs::path& folder);

// Finds the files of one DeepSpeed checkpoint, which DeepSpeed calls a tag.
class TagFolder {
 public:
  // `source` is a tag's folder or its parent. In a parent, `tag` or else the `latest` file chooses the tag.
  // Unsupported layouts that show in the file names are refused here.
  TagFolder(const fs::path& source, const std::optional<std::string>& tag);

  const fs::path& path() const { return path_; }

  // Stage 3 has a model file for each rank. The other stages have one, which is rank 0's.
  fs::path model_file(int64_t rank) const;
  fs::path optimizer_file(int64_t rank) const;

 private:
  fs::path path_;
  bool model_by_rank_;
  bool bf16_;  // The optimizer files then have a prefix.
};

}  // namespace shoal::deepspeed
