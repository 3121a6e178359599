#pragma once

#include <optional>
#include <string>

#include "shoal/core/json.h"
#include "shoal/io/data/objective.h"

namespace shoal::data {

// Guesses from the names and values of a row's columns which --columns flag would fit it to a format, and
// returns that advice as the end of an error message.
std::string suggest_columns(const Json& row);

// The same for DPO, KTO or GRPO. It returns nothing if some field has no column with a likely name.
std::optional<std::string> suggest_prompted_columns(const Json& row, ObjectiveKind objective);

// The likeliest column that is named as a prompt and has text which `shown` lacks, if there is one.
std::optional<std::string> find_unseen_prompt(const Json& row, const Json& shown);

}  // namespace shoal::data
