#include "shoal/training/trainer/progress.h"

namespace shoal::trainer {

Json to_json(const Progress& progress) {
  Json json = {{"step", progress.step},
               {"applied_steps", progress.applied_steps},
               {"samples", progress.samples},
               {"epoch", progress.position.epoch},
               {"row", progress.position.row}};
  json.update(progress.loss_scale.to_json());
  return json;
}

Progress progress_from_json(const Json& json) {
  return {.step = json.at("step"),
          .applied_steps = json.at("applied_steps"),
          .samples = json.at("samples"),
          .position = {.epoch = json.at("epoch"), .row = json.at("row")},
          .loss_scale = optim::LossScaler::State::from_json(json)};
}

}  // namespace shoal::trainer
