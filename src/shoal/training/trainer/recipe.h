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

// Returns the run's recipe: the settings that decide its result, by name, without the parallel layout. A
// checkpoint stores it, so that a resumed run can report what has changed. It is collective.
Json describe_recipe(const TrainOptions& options, const config::TrainSettings& settings,
                     const models::Model& model, const data::Dataset& data, comm::Communicator& world);

// Throws an InputError if the data has changed, or if a setting differs because its flag was left out. Any
// other difference is the user's choice, and gets a warning.
void compare_recipes(const Json& saved, const Json& current, const TrainOptions& options,
                     const data::Dataset& data);

// Call it if a resumed run's batch size has changed. It throws an InputError if the cause is a flag that was
// left out.
void refuse_forgotten_batch(const Json& saved, const TrainOptions& options);

// Whether a resumed run has rows that were not checked when it started. That happens after an import, or if
// the same files are now read with other options.
bool has_unchecked_rows(const Json& saved, const Json& current);

}  // namespace shoal::trainer
