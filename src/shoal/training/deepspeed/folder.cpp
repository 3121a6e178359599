#include "shoal/training/deepspeed/folder.h"

#include <algorithm>
#include <set>

#include "shoal/core/strings.h"

namespace shoal::deepspeed {
namespace {

constexpr const char* kRank = "zero_pp_rank_";
constexpr const char* kBf16Rank = "bf16_zero_pp_rank_";
constexpr const char* kModelFile = "mp_rank_00_model_states.pt";
constexpr const char* kOptimizerFile = "mp_rank_00_optim_states.pt";

bool holds(const fs::path& folder, std::string_view prefix, std::string_view suffix) {
  std::error_code unreadable;
  return std::any_of(fs::directory_iterator(folder, unreadable), {}, [&](const fs::path& entry) {
    const std::string name = entry.filename();
    return name.starts_with(prefix) && name.ends_with(suffix);
  });
}

std::string suggest_tags(const fs::path& source) {
  std::set<std::string> tags;
  for (const fs::path& entry : fs::directory_iterator(source)) {
    if (is_tag(entry)) tags.insert(entry.filename());
  }
  return tags.empty()
             ? "; name the folder that save_checkpoint wrote to, or one of Trainer's checkpoint-N folders"
             : "; pass --tag with one of " + join(tags);
}

std::optional<std::string> latest_tag(const fs::path& source) {
  if (!fs::is_regular_file(source / "latest")) return std::nullopt;
  const std::string text = read_text_file(source / "latest");
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

fs::path find_tag(const fs::path& source, const std::optional<std::string>& wanted) {
  require(fs::is_directory(source), source, " is not a folder; name the folder of a DeepSpeed checkpoint");
  const std::optional<std::string> tag = wanted ? wanted : latest_tag(source);
  fs::path folder = tag ? source / *tag : source;
  if (!is_tag(folder)) reject("there is no DeepSpeed checkpoint in ", folder, suggest_tags(source));
  return folder;
}

fs::path require_file(const fs::path& file, int64_t rank) {
  require(fs::is_regular_file(file), file, " is missing; copy the files of rank ", rank,
          " there, from whichever machine wrote them");
  return file;
}

}  // namespace

bool is_tag(const fs::path& folder) {
  return holds(folder, "", "_model_states.pt") || holds(folder, "", "_optim_states.pt");
}

TagFolder::TagFolder(const fs::path& source, const std::optional<std::string>& tag)
    : path_(find_tag(source, tag)),
      model_by_rank_(holds(path_, kRank, kModelFile)),
      bf16_(holds(path_, kBf16Rank, kOptimizerFile)) {
  require(!fs::exists(path_ / "offloaded_tensors"), path_,
          " keeps its state in NVMe swap files, which cannot be imported", kWeightsOnlyRemedy);
  require(!fs::exists(path_ / "zero" / "optimizer_state.pt"), path_,
          " is a universal checkpoint; import the ZeRO checkpoint that it was converted from");
  require(!holds(path_, "layer_", "model_states.pt"), path_,
          " was saved with pipeline or expert parallelism, which cannot be imported", kWeightsOnlyRemedy);
  const bool mixed =
      (model_by_rank_ && fs::exists(path_ / kModelFile)) || (bf16_ && holds(path_, kRank, kOptimizerFile));
  require(!mixed, path_,
          " mixes the files of runs with different stages or dtypes; remove those of the older");
}

fs::path TagFolder::model_file(int64_t rank) const {
  return require_file(path_ / (model_by_rank_ ? concat(kRank, rank, "_", kModelFile) : kModelFile), rank);
}

fs::path TagFolder::optimizer_file(int64_t rank) const {
  return require_file(path_ / concat(bf16_ ? kBf16Rank : kRank, rank, "_", kOptimizerFile), rank);
}

}  // namespace shoal::deepspeed
