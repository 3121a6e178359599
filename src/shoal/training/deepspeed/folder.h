#pragma once

#include <optional>
#include <string>

#include "shoal/core/file.h"

namespace shoal::deepspeed {

// What to do with a checkpoint whose weights are of use but whose optimizer state is not.
inline constexpr const char* kWeightsOnlyRemedy =
    "; to train from its weights alone, make a model folder of them with DeepSpeed and give that as --model";

// Whether DeepSpeed has saved into this very folder.
bool is_tag(const fs::path& folder);

// The files of one tag.
class TagFolder {
 public:
  // `source` is a tag's folder, or holds the one that `tag` or else its `latest` file names. Layouts that
  // cannot be imported are refused here if the names of the files give them away.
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
