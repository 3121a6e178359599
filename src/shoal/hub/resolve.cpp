#include "shoal/hub/resolve.h"

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>

#include "shoal/base/log.h"
#include "shoal/hub/cache.h"
#include "shoal/hub/weight_map.h"
#include "shoal/hub/weights.h"

namespace shoal::hub {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kModelWeights = "model.safetensors";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

bool contains(const Names& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool has_config(const Names& files) { return contains(files, kConfig) || contains(files, kAdapterConfig); }

// The configs come last, so an interrupted download never passes for a whole one.
Names metadata_among(const Names& files) {
  Names chosen;
  std::copy_if(files.begin(), files.end(), std::back_inserter(chosen), is_companion_file);
  for (const char* config : {kAdapterConfig, kConfig}) {
    if (contains(files, config)) chosen.emplace_back(config);
  }
  return chosen;
}

bool is_sharded(const Names& files) {
  return !contains(files, kModelWeights) && contains(files, weight_index_name());
}

// A sharded model's index must be in the snapshot already.
Names weights_among(const Names& files, const fs::path& snapshot) {
  Names chosen;
  for (const char* single : {kAdapterWeights, kModelWeights}) {
    if (contains(files, single)) chosen.emplace_back(single);
  }
  if (is_sharded(files)) {
    for (const auto& [shard, tensors] : read_weight_map(snapshot / weight_index_name())) {
      chosen.push_back(shard);
    }
  }
  return chosen;
}

bool is_complete(const fs::path& snapshot, Needs needs) {
  const auto is_present = [&](const std::string& name) { return fs::exists(snapshot / name); };
  Names files = {kConfig, kAdapterConfig, kModelWeights, kAdapterWeights, weight_index_name()};
  std::erase_if(files, std::not_fn(is_present));
  if (!has_config(files)) return false;
  if (needs == Needs::Metadata) return true;
  const Names weights = weights_among(files, snapshot);
  return !weights.empty() && std::all_of(weights.begin(), weights.end(), is_present);
}

// Refuses a repository that cannot be used before any of it is downloaded. One with no weights at all is let
// through, as such a folder would be.
void check_usable(const std::string& repository, const Names& files, Needs needs) {
  const bool readable =
      contains(files, kModelWeights) || contains(files, kAdapterWeights) || is_sharded(files);
  if (needs == Needs::Weights && !readable && std::any_of(files.begin(), files.end(), holds_weights)) {
    reject_missing_weights(repository, contains(files, kAdapterConfig) ? "adapter_model" : "model", files);
  }
  require(has_config(files), repository, " has no config.json; name a model in the format of transformers");
}

fs::path download(const Settings& settings, const ModelName& name, const ModelCache& cache, Needs needs,
                  int listing_attempts) {
  Remote remote(settings, name.repository);
  Listing listing = remote.list(name.revision, listing_attempts);
  check_usable(name.repository, listing.files, needs);
  const std::string commit = cache.agree_on_commit(listing.commit);
  if (commit != listing.commit) listing = remote.list(commit);

  for (const std::string& file : metadata_among(listing.files)) cache.fetch(remote, commit, file);
  if (needs == Needs::Weights) {
    if (is_sharded(listing.files)) cache.fetch(remote, commit, weight_index_name());
    for (const std::string& file : weights_among(listing.files, cache.snapshot(commit))) {
      cache.fetch(remote, commit, file);
    }
  }
  // Until now the revision has led to the older snapshot, which still serves offline.
  cache.record_commit(commit);
  return cache.snapshot(commit);
}

fs::path resolve_name(const ModelName& name, Needs needs) {
  const Settings settings = settings_from_environment();
  const ModelCache cache(settings.cache, name);
  const auto known = cache.known_commit();
  const bool cached = known && is_complete(cache.snapshot(*known), needs);
  if (settings.offline) {
    require(cached, name.repository, "@", name.revision, " is not a folder, and is missing or incomplete in ",
            settings.cache, "; unset HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE) to download it");
    return cache.snapshot(*known);
  }
  try {
    return download(settings, name, cache, needs, cached ? 1 : Remote::kAttempts);
  } catch (const Unreachable& error) {
    // Other ranks may have reached the hub and settled on a newer commit than the cached one.
    if (cached && cache.agree_on_commit(*known) == *known) {
      log_info("using the cached ", name.repository, ", since ", settings.endpoint,
               " cannot be reached: ", error.what());
      return cache.snapshot(*known);
    }
    fail("cannot download ", name.repository, " from ", settings.endpoint, ": ", error.what(),
         "; check the network, HTTPS_PROXY and HF_ENDPOINT, then run again to continue");
  }
}

// Such a model usually comes without a config.json, whose absence would be a puzzling complaint.
void refuse_gguf(const fs::path& path) {
  std::error_code error;
  const auto check = [](const fs::path& file) {
    require(file.extension() != ".gguf", file, " is ", kGgufRemedy);
  };
  if (!fs::is_directory(path, error)) return check(path);
  if (fs::exists(path / kConfig, error) || fs::exists(path / kAdapterConfig, error)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) check(entry.path());
}

// An archive can hold a pipe or a link to a device, and reading one may never end.
void refuse_endless_files(const fs::path& folder) {
  for (const fs::path& within : {folder, folder / "additional_chat_templates"}) {
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(within, error)) {
      const fs::path extension = entry.path().extension();
      const bool may_be_read = extension == ".json" || extension == ".jinja" || extension == ".safetensors";
      require(!may_be_read || !entry.is_other(error), entry.path(),
              " is a pipe or a device; replace it with a file");
    }
  }
}

}  // namespace

bool is_companion_file(const std::string& name) {
  constexpr std::array kNames = {"generation_config.json",
                                 "tokenizer.json",
                                 "tokenizer_config.json",
                                 "tokenizer.model",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "vocab.json",
                                 "merges.txt",
                                 "chat_template.jinja",
                                 "chat_template.json"};
  return std::find(kNames.begin(), kNames.end(), name) != kNames.end() ||
         (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja"));
}

fs::path resolve_model(const std::string& folder_or_name, Needs needs) {
  fs::path path(folder_or_name);
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  refuse_gguf(path);
  if (fs::is_directory(status)) {
    refuse_endless_files(path);
    return path;
  }
  require(!fs::exists(status), path, " is a file; name the model's folder");
  const auto name = parse_model_name(folder_or_name);
  require(name.has_value(), "cannot open the folder ", path, ": ", error.message(),
          "; name a model's folder, or a hub model as owner/name");
  require(folder_or_name != name->repository || !fs::is_directory(path.parent_path(), error), "the folder ",
          path.parent_path(), " has no ", path.filename(), "; for the hub model of this name, write ",
          folder_or_name, "@main");
  return resolve_name(*name, needs);
}

}  // namespace shoal::hub
