#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::granitemoe(nn::Fields& config) {
  nn::ModelConfig model = granite(config);
  const nn::ExpertNames names{.router = "block_sparse_moe.router.layer",
                              .module = "block_sparse_moe.",
                              .each = {{"input_linear.weight"}, "output_linear.weight"},
                              .stacked = true};
  read_experts(config, "intermediate_size", {.names = names}, model);
  return model;
}
