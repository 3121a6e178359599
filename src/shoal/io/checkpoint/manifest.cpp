#include "shoal/io/checkpoint/manifest.h"

#include <algorithm>

#include "shoal/backend/comm/numbers.h"
#include "shoal/core/error.h"
#include "shoal/core/layout/balance.h"
#include "shoal/io/checkpoint/checkpoint_manager.h"
#include "shoal/io/checkpoint/replacement.h"

namespace shoal::checkpoint {
namespace {

// A manifest starts with this text and 16 hexadecimal digits, which are the checksum of the rest.
constexpr std::string_view kOpening = "{\n  \"checksum\": \"";
constexpr size_t kCheckedFrom = kOpening.size() + 16;

std::string seal(std::string_view text) {
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(text.substr(kCheckedFrom))));
  return concat(kOpening, hexadecimal(checksum.value()), text.substr(kCheckedFrom));
}

Json entry_for(const FileRecord& file) {
  return {{"name", file.name}, {"bytes", file.bytes}, {"xxh3", hexadecimal(file.checksum)}};
}

bool is_sealed(std::string_view text) { return text.size() >= kCheckedFrom && text == seal(text); }

enum class Finding : int64_t { Whole, Missing, WrongSize, WrongContents, Unreadable };

Finding check_file(const fs::path& file, const Json& expected) {
  try {
    if (!fs::is_regular_file(file)) return Finding::Missing;
    if (expected.at("bytes") != fs::file_size(file)) return Finding::WrongSize;
    return expected.at("xxh3") == hexadecimal(record_of(file).checksum) ? Finding::Whole
                                                                        : Finding::WrongContents;
  } catch (const std::runtime_error&) {
    return Finding::Unreadable;
  }
}

std::string describe(Finding finding, const fs::path& file, const Json& expected) {
  if (finding == Finding::Missing) return concat(file, " is missing");
  if (finding == Finding::Unreadable) return concat(file, " cannot be read");
  if (finding == Finding::WrongContents) return concat(file, " does not match its checksum");
  return concat(file, " has ", fs::file_size(file), " bytes instead of ", expected.at("bytes"));
}

std::optional<std::string> find_damage(const fs::path& folder, const Json& files, comm::Communicator& world) {
  std::vector<fs::path> paths;
  std::vector<double> sizes;
  for (const Json& file : files) {
    const fs::path name = file.at("name").get<std::string>();
    require(name.is_relative() && std::find(name.begin(), name.end(), "..") == name.end(),
            folder / kManifestName, " names ", name, ", which is outside its folder");
    paths.push_back(folder / name);
    sizes.push_back(file.at("bytes"));
  }
  const std::vector<int> checkers = layout::balance(sizes, world.size());
  std::vector<int64_t> findings(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) {
    if (checkers[i] == world.rank()) findings[i] = static_cast<int64_t>(check_file(paths[i], files[i]));
  }
  comm::all_reduce_numbers<int64_t>(world, findings, comm::Reduction::Max, "checksums");
  for (size_t i = 0; i < paths.size(); ++i) {
    if (findings[i] != 0) return describe(static_cast<Finding>(findings[i]), paths[i], files[i]);
  }
  return std::nullopt;
}

}  // namespace

void write_manifest(const fs::path& folder, const Json& state, std::vector<FileRecord> known) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    if (entry.is_directory() || std::ranges::count(known, name, &FileRecord::name) > 0) continue;
    known.push_back(record_of(entry));
    known.back().name = name;
  }
  std::ranges::sort(known, {}, &FileRecord::name);
  Json files = Json::array();
  for (const FileRecord& file : known) files.push_back(entry_for(file));
  const Json manifest = {
      {"checksum", hexadecimal(0)}, {"format_version", kFormatVersion}, {"files", files}, {"state", state}};
  write_file_atomically(folder / kManifestName, seal(manifest.dump(2) + "\n"));
}

std::optional<Json> read_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  if (!fs::is_regular_file(path)) return std::nullopt;
  const std::string text = read_file(path);
  if (!is_sealed(text)) return std::nullopt;
  Json manifest = parse_json(text, concat(path));
  if (!manifest["files"].is_array() || !manifest["state"].is_object()) return std::nullopt;
  return manifest;
}

bool manifest_lists(const fs::path& folder, const FileRecord& file) {
  const std::optional<Json> manifest = read_manifest(folder);
  if (!manifest) return false;
  const Json& files = manifest->at("files");
  return std::find(files.begin(), files.end(), entry_for(file)) != files.end();
}

Inspection inspect(const fs::path& folder, comm::Communicator& world) {
  const fs::path path = folder / kManifestName;
  if (!fs::is_regular_file(path)) return {concat(path, " is missing")};
  const std::string text = read_file(path);
  if (!is_sealed(text)) return {concat(path, " does not match its checksum")};
  const Json manifest = parse_json(text, concat(path));
  try {
    require(manifest.at("format_version") == kFormatVersion, folder, " has checkpoint format ",
            manifest.at("format_version"), ", and this Shoal reads format ", kFormatVersion,
            "; upgrade Shoal");
    if (auto damage = find_damage(folder, manifest.at("files"), world)) return {std::move(damage)};
    return {std::nullopt, manifest.at("state")};
  } catch (const Json::exception& error) {
    return {concat(path, " is not a manifest that Shoal wrote: ", error.what())};
  }
}

bool has_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  return fs::is_regular_file(path) && read_file(path).starts_with(kOpening);
}

bool is_checkpoint(const fs::path& folder) {
  const fs::path path = fs::weakly_canonical(folder);
  const bool is_step =
      path.parent_path().filename() == kStoreFolder && path.filename().string().starts_with("step-");
  return is_step || has_manifest(path);
}

Json verify(const fs::path& folder, comm::Communicator& world) {
  if (world.rank() == 0) restore_if_hidden(folder);
  world.barrier("finding a checkpoint");
  require(fs::is_directory(folder), "there is no checkpoint ", folder, "; name a folder that was saved");
  Inspection inspection = inspect(folder, world);
  if (inspection.damage) reject("the checkpoint is damaged: ", *inspection.damage, "; use another");
  return std::move(inspection.state);
}

std::optional<Json> verify_if_checkpoint(const fs::path& folder, comm::Communicator& world) {
  return is_checkpoint(folder) ? std::optional(verify(folder, world)) : std::nullopt;
}

}  // namespace shoal::checkpoint
