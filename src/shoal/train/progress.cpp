#include "shoal/train/progress.h"

namespace shoal::train {

Json to_json(const Progress& progress) {
  return {{"step", progress.step},
          {"applied_steps", progress.applied_steps},
          {"samples", progress.samples},
          {"hopeless_skips", progress.hopeless_skips},
          {"epoch", progress.position.epoch},
          {"row", progress.position.row},
          {"loss_scale", progress.loss_scale.scale},
          {"hysteresis_left", progress.loss_scale.hysteresis_left},
          {"clean_steps", progress.loss_scale.clean_steps}};
}

Progress progress_from_json(const Json& json) {
  return {.step = json.at("step"),
          .applied_steps = json.at("applied_steps"),
          .samples = json.at("samples"),
          .hopeless_skips = json.at("hopeless_skips"),
          .position = {.epoch = json.at("epoch"), .row = json.at("row")},
          .loss_scale = {.scale = json.at("loss_scale"),
                         .hysteresis_left = json.at("hysteresis_left"),
                         .clean_steps = json.at("clean_steps")}};
}

}  // namespace shoal::train
