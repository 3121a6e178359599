#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shoal::hub {

// A model on the hub. Both parts are safe to use in a path.
struct ModelName {
  std::string repository;  // "owner/name", or "name".
  std::string revision;    // A branch, a tag or a commit.
};

// Parses "repository" or "repository@revision". Empty if that is not a valid name on the hub.
std::optional<ModelName> parse_model_name(const std::string& text);

// Whether the text is a full Git commit hash.
bool is_commit(std::string_view text);

}  // namespace shoal::hub
