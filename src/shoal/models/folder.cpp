#include "shoal/models/folder.h"

#include <fnmatch.h>
#include <unistd.h>

#include "shoal/core/error.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/hub/resolve.h"
#include "shoal/nn/names.h"

namespace shoal::models {
namespace {

bool is_weights_or_config(const std::string& name) {
  for (const char* stem : {"model", nn::kAdapterStem}) {
    for (const char* ending :
         {".safetensors", ".safetensors.index.json", "-[0-9]*-of-[0-9]*[0-9].safetensors"}) {
      if (::fnmatch(concat(stem, ending).c_str(), name.c_str(), FNM_PATHNAME) == 0) return true;
    }
  }
  return name == "config.json" || name == nn::kAdapterConfig;
}

// Looks one level down too, where further chat templates lie.
std::vector<fs::path> files_named(const fs::path& folder, bool (*accepts)(const std::string&)) {
  std::vector<fs::path> files;
  if (!fs::is_directory(folder)) return files;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied), end;
       entry != end; ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    if (accepts(entry->path().lexically_relative(folder))) files.push_back(*entry);
  }
  return files;
}

}  // namespace

bool is_chat_template(const fs::path& name) {
  return name.extension() == ".jinja" || name == "chat_template.json";
}

AuxiliaryFiles read_auxiliary_files(const fs::path& folder) {
  AuxiliaryFiles auxiliary_files;
  for (const fs::path& file : files_named(folder, hub::is_companion_file)) {
    if (fs::is_regular_file(file)) auxiliary_files[file.lexically_relative(folder)] = read_file(file);
  }
  return auxiliary_files;
}

bool has_tokenizer(const fs::path& folder) { return fs::exists(folder / "tokenizer.json"); }

std::optional<fs::path> adapters_chat_template(const fs::path& adapter, const fs::path& text_folder) {
  fs::path own = adapter / kChatTemplate;
  const fs::path base = text_folder / kChatTemplate;
  if (!fs::exists(own) || (fs::exists(base) && read_file(base) == read_file(own))) return std::nullopt;
  return own;
}

void overlay_auxiliary_files(AuxiliaryFiles& base, const fs::path& adapter) {
  AuxiliaryFiles own = read_auxiliary_files(adapter);
  const bool replaces_tokenizer = has_tokenizer(adapter), replaces_templates = own.contains(kChatTemplate);
  std::erase_if(base, [&](const auto& file) {
    return replaces_tokenizer ? file.first != "generation_config.json" && !hub::is_processor_file(file.first)
                              : replaces_templates && is_chat_template(file.first);
  });
  own.merge(base);
  base = std::move(own);
}

void write_auxiliary_files(const fs::path& folder, const AuxiliaryFiles& auxiliary_files) {
  for (const auto& [name, contents] : auxiliary_files) {
    fs::create_directories((folder / name).parent_path());
    write_file_atomically(folder / name, contents);
  }
}

std::vector<fs::path> weight_and_config_files(const fs::path& folder) {
  return files_named(folder, is_weights_or_config);
}

std::vector<fs::path> model_files(const fs::path& folder) {
  return files_named(folder, [](const std::string& name) {
    return is_weights_or_config(name) || hub::is_companion_file(name);
  });
}

void prepare_destination(const fs::path& folder, const std::vector<fs::path>& sources) {
  require(!checkpoint::is_checkpoint(folder), folder, " is a checkpoint; write to another folder");
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create the folder ", folder, ": ", error.message());
  if (::access(folder.c_str(), W_OK) != 0) reject("cannot write to ", folder, ": ", errno_text());
  for (const fs::path& source : sources) {
    require(!fs::equivalent(source, folder), folder,
            " is where the weights come from; write to another folder");
  }
}

}  // namespace shoal::models
