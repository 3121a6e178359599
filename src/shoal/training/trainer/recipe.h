#pragma once

#include "shoal/core/json.h"
#include "shoal/io/data/dataset.h"
#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

bool is_given(const TrainOptions& options, std::string_view flag);

// The settings that decide a run's result, by name, and none of its layout. A checkpoint keeps them, so that
// a resumed run can say what has changed. Collective.
Json describe_recipe(const TrainOptions& options, const config::TrainSettings& settings,
                     const models::Model& model, const data::Dataset& data, comm::Communicator& world);

// Other data is an InputError, and so is a setting that differs because its flag was left out. Each other
// difference is the user's choice, and gets a warning.
void compare_recipes(const Json& saved, const Json& current, const TrainOptions& options,
                     const data::Dataset& data);

// For a resumed run whose batch has changed: an InputError if that is because a flag was left out.
void refuse_forgotten_batch(const Json& saved, const TrainOptions& options);

// Whether the resumed run has rows that its start never saw: after an import, or if it reads its files in
// another way.
bool has_unchecked_rows(const Json& saved, const Json& current);

}  // namespace shoal::trainer
