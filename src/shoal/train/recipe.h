#pragma once

#include "shoal/base/json.h"
#include "shoal/data/dataset.h"
#include "shoal/train/options.h"

namespace shoal::train {

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

// The settings that decide a run's result, by name, and none of its layout. A checkpoint keeps them, so that
// a resumed run can say what has changed.
Json describe_recipe(const TrainOptions& options, const config::TrainSettings& settings,
                     const model::Model& model, const data::Dataset& data);

// Warns of each difference.
void compare_recipes(const Json& saved, const Json& current);

}  // namespace shoal::train
