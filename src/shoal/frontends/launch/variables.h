#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/file.h"

namespace shoal::launch {

// An environment, or overrides for one.
using Variables = std::map<std::string, std::string>;

Variables own_variables();
void set_own_variables(const Variables& variables);

// An empty value counts as unset.
std::optional<std::string> value_of(const Variables& variables, const std::string& name);

// Finds .deepspeed_env, or the file that DS_ENV_FILE names, in the home folder and then in `folder`.
std::vector<fs::path> environment_files(const Variables& own, const fs::path& folder);

// Reads their NAME=VALUE lines, of which the last wins. $NAME expands from earlier lines or from `own`.
Variables read_environment_files(const std::vector<fs::path>& files, const Variables& own);

// Returns the variables that are forwarded to other hosts, which will run in `folder`.
Variables forwarded_variables(const Variables& own, const fs::path& folder);

}  // namespace shoal::launch
