#pragma once

#include <optional>
#include <string>

#include "shoal/core/file.h"

namespace shoal::hub {

// How to reach the hub and where its files are kept.
struct Settings {
  std::string endpoint;  // Without a final slash.
  std::optional<std::string> token;
  std::string token_source;  // The variable or file that gave the token, for messages.
  bool withholds_token;      // HF_HUB_DISABLE_IMPLICIT_TOKEN is set, so `token` is empty.
  fs::path cache;
  std::optional<std::string> ca_bundle;  // A file or a folder.
  std::optional<std::string> ca_folder;
  long stall_seconds;  // How long a server may send nothing.
  bool offline;
  bool show_progress;
  bool uses_links;
};

// Reads the environment variables that huggingface_hub and its HTTP clients read.
Settings settings_from_environment();

}  // namespace shoal::hub
