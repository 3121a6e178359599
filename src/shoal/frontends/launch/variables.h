#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/file.h"

namespace shoal::launch {

// An environment, or a part to lay over one.
using Variables = std::map<std::string, std::string>;

Variables own_variables();
void set_own_variables(const Variables& variables);

// An empty value counts as unset.
std::optional<std::string> value_of(const Variables& variables, const std::string& name);

// The .deepspeed_env files that exist, in the home folder and then in `folder`. DS_ENV_FILE renames them.
std::vector<fs::path> environment_files(const Variables& own, const fs::path& folder);

// Their NAME=VALUE lines, of which the last wins. $NAME stands for an earlier line's value or one of `own`.
Variables read_environment_files(const std::vector<fs::path>& files, const Variables& own);

// What other hosts get from this one's environment, when they run in `folder`.
Variables forwarded_variables(const Variables& own, const fs::path& folder);

}  // namespace shoal::launch
