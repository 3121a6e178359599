#include "shoal/io/data_files/kinds.h"

#include <algorithm>
#include <array>
#include <set>

#include "shoal/core/json.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/rows.h"

namespace shoal::data_files {
namespace {

constexpr std::string_view kSavedState = "state.json";

// Files with the extensions of data that `datasets` and other tools keep for themselves.
bool is_metadata(std::string_view name) {
  constexpr std::array<std::string_view, 10> kNames = {
      "config.json",  "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "dataset-metadata.json",
      "package.json", "package-lock.json", "tsconfig.json",      "_category_.json",   "_meta.json"};
  const std::string_view base = base_name(name);
  return std::ranges::count(kNames, base) > 0 || (base.starts_with("cache-") && base.ends_with(".arrow"));
}

// Returns the shards of the saved data set in `folder`, which is empty or ends in a slash.
Names saved_shards(const std::string& folder, const std::set<std::string>& present,
                   const hub::FetchFile& fetch) {
  const fs::path file = fetch(concat(folder, kSavedState));
  Names shards;
  try {
    const auto state = read_json_file<LargeJson>(file);
    for (const LargeJson& shard : state.at("_data_files")) {
      shards.push_back(folder + shard.at("filename").get<std::string>());
      require(present.contains(shards.back()), file, " lists ", excerpt(shards.back()),
              ", which is missing; copy the whole folder, or save the data set again");
    }
  } catch (const LargeJson::exception&) {
    reject(file, " does not list its _data_files as save_to_disk does; save the data set again");
  }
  return shards;
}

// Saving over an earlier data set leaves its shards behind, and `map` writes its results beside them.
void keep_saved_shards(Names& files, const hub::FetchFile& fetch, Skipped& skipped) {
  const std::set<std::string> present(files.begin(), files.end());
  Names kept;
  for (const std::string& file : files) {
    const std::string folder = file.substr(0, file.size() - base_name(file).size());
    if (!present.contains(folder + "state.json") || !present.contains(folder + "dataset_info.json")) {
      kept.push_back(file);
    } else if (base_name(file) == kSavedState) {
      std::ranges::copy(saved_shards(folder, present, fetch), std::back_inserter(kept));
    }
  }
  const std::set<std::string> is_kept(kept.begin(), kept.end());
  skipped.remove_if(files, "not data", [&](const std::string& file) { return !is_kept.contains(file); });
  files = std::move(kept);
}

}  // namespace

Kind kind_of(std::string_view name) {
  using enum data::FileFormat;
  switch (data::format_by_name(name)) {
    case Parquet:
      return Kind::Parquet;
    case ArrowFile:
    case ArrowStream:
      return Kind::Arrow;
    case Csv:
      return Kind::Csv;
    case PlainText:
      return Kind::Text;
    case Markdown:
      return Kind::Markdown;
    case Json:
    case Unknown:
      break;
  }
  return Kind::Json;
}

bool is_about_the_data(std::string_view name) {
  constexpr std::array<std::string_view, 9> kStems = {"readme",    "license",      "licence",
                                                      "copying",   "notice",       "citation",
                                                      "changelog", "contributing", "requirements"};
  const std::string_view base = base_name(name);
  return kind_of(name) >= Kind::Text &&
         std::ranges::count(kStems, to_lower(base.substr(0, base.find('.')))) > 0;
}

bool holds_rows(std::string_view name) {
  return data::has_data_extension(name) && kind_of(name) < Kind::Text;
}

void keep_data(Names& files, const hub::FetchFile& fetch, Skipped& skipped) {
  keep_saved_shards(files, fetch, skipped);
  skipped.remove_if(files, "not data", [](const std::string& name) {
    return !data::has_data_extension(name) || is_metadata(name);
  });
  if (std::ranges::any_of(files, holds_rows)) skipped.remove_if(files, "about the data", is_about_the_data);
}

void keep_commonest_kind(Names& files, Skipped& skipped) {
  std::map<Kind, int64_t> counts;
  for (const std::string& file : files) ++counts[kind_of(file)];
  if (counts.size() > 1) counts.erase(Kind::Markdown);  // It documents the others.
  const auto commonest = std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; });
  skipped.remove_if(files, "in another format",
                    [&](const std::string& file) { return kind_of(file) != commonest->first; });
}

}  // namespace shoal::data_files
