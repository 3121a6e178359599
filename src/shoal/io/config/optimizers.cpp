#include "shoal/io/config/optimizers.h"

#include <cmath>

namespace shoal::config {
namespace {

// Coefficients are computed in double and rounded to float once.
float to_float(double value) { return static_cast<float>(value); }

kernels::Average average(double beta) { return {to_float(beta), to_float(1 - beta)}; }

kernels::Descend descent(double rate, double decay) { return {to_float(rate), to_float(1 - rate * decay)}; }

double correction(const OptimizerSettings& now, double beta, int64_t step) {
  return now.bias_correction ? 1 - std::pow(beta, step) : 1;
}

template <bool kDecoupled>
Update adam_update(const OptimizerSettings& now, int64_t step) {
  return {kernels::Adam{.first = average(now.beta1),
                        .second = average(now.beta2),
                        .rate = to_float(now.lr / correction(now, now.beta1, step)),
                        .root_factor = to_float(1 / std::sqrt(correction(now, now.beta2, step))),
                        .epsilon = to_float(now.eps),
                        .coupled_decay = to_float(kDecoupled ? 0 : now.weight_decay),
                        .shrink = to_float(kDecoupled ? 1 - now.lr * now.weight_decay : 1)}};
}

Update lion_update(const OptimizerSettings& now, int64_t /*step*/) {
  return {kernels::Lion{.blend = average(now.beta1),
                        .momentum = average(now.beta2),
                        .rate = to_float(now.lr),
                        .shrink = to_float(1 - now.lr * now.weight_decay)}};
}

Update adagrad_update(const OptimizerSettings& now, int64_t /*step*/) {
  return {kernels::Adagrad{
      .rate = to_float(now.lr), .epsilon = to_float(now.eps), .coupled_decay = to_float(now.weight_decay)}};
}

Update sgd_update(const OptimizerSettings& now, int64_t step) {
  if (now.momentum == 0) return {descent(now.lr, now.weight_decay)};
  // As in PyTorch, the first gradient is not dampened.
  return {
      kernels::MomentumSgd{.momentum = {to_float(now.momentum), to_float(step == 1 ? 1 : 1 - now.dampening)},
                           .momentum_rate = to_float(now.lr * (now.nesterov ? now.momentum : 1)),
                           .gradient_rate = to_float(now.nesterov ? now.lr : 0),
                           .coupled_decay = to_float(now.weight_decay)}};
}

Update lamb_update(const OptimizerSettings& now, int64_t step) {
  const double rate = now.lr * std::sqrt(correction(now, now.beta2, step)) / correction(now, now.beta1, step);
  return {kernels::LambDirection{.first = average(now.beta1),
                                 .second = average(now.beta2),
                                 .inner_epsilon = to_float(now.eps_inside_sqrt ? now.eps : 0),
                                 .outer_epsilon = to_float(now.eps_inside_sqrt ? 0 : now.eps),
                                 .decay = to_float(now.weight_decay)},
          Postprocess::TrustRatio, descent(rate, 0)};
}

Update muon_update(const OptimizerSettings& now, int64_t /*step*/) {
  return {kernels::MuonDirection{average(now.momentum)}, Postprocess::Orthogonalize,
          descent(now.muon_lr, now.weight_decay)};
}

OptimizerKey bias_correction_key() { return {"bias_correction", &OptimizerSettings::bias_correction}; }

OptimizerType adam_type(const char* name, decltype(OptimizerType::update) update) {
  return {.name = name,
          .defaults = {.lr = 1e-3},
          .states = {"exp_avg", "exp_avg_sq"},
          .update = update,
          .has_betas = true,
          .has_eps = true,
          .keys = {bias_correction_key()}};
}

void check_sgd(const OptimizerSettings& given) {
  require(!given.nesterov || (given.momentum > 0 && given.dampening == 0),
          "optimizer.params.nesterov needs a momentum above 0 and no dampening");
}

void check_lamb(const OptimizerSettings& given) {
  require(given.min_coeff <= given.max_coeff, "optimizer.params.min_coeff is ", given.min_coeff,
          ", but must not exceed max_coeff, which is ", given.max_coeff);
}

}  // namespace

const std::vector<OptimizerType>& optimizer_types() {
  static const std::vector<OptimizerType> types = {
      adam_type("AdamW", adam_update<true>),
      adam_type("Adam", adam_update<false>),
      {.name = "Lion",
       .defaults = {.lr = 1e-3},
       .states = {"exp_avg"},
       .update = lion_update,
       .has_betas = true},
      {.name = "Adagrad",
       .defaults = {.lr = 1e-2, .eps = 1e-10},
       .states = {"sum"},
       .update = adagrad_update,
       .has_eps = true},
      {.name = "SGD",
       .defaults = {.lr = 1e-3},
       .states = {"momentum_buffer"},
       .update = sgd_update,
       .keys = {{"momentum", &OptimizerSettings::momentum, kFraction},
                {"dampening", &OptimizerSettings::dampening, kFraction},
                {"nesterov", &OptimizerSettings::nesterov}},
       .check = check_sgd},
      {.name = "Lamb",
       .defaults = {.lr = 1e-3},
       .states = {"exp_avg", "exp_avg_sq"},
       .update = lamb_update,
       .has_betas = true,
       .has_eps = true,
       .keys = {bias_correction_key(),
                {"min_coeff", &OptimizerSettings::min_coeff},
                {"max_coeff", &OptimizerSettings::max_coeff},
                {"eps_inside_sqrt", &OptimizerSettings::eps_inside_sqrt}},
       .check = check_lamb},
      {.name = "Muon",
       .defaults = {.lr = 3e-4, .beta2 = 0.95, .eps = 1e-10, .momentum = 0.95},
       .states = {"momentum_buffer"},
       .update = muon_update,
       .has_betas = true,
       .has_eps = true,
       .keys = {bias_correction_key(),
                {"momentum", &OptimizerSettings::momentum, kBelowOne},
                {"per_head_muon", &OptimizerSettings::per_head_muon}}},
  };
  return types;
}

const OptimizerType& type_of(OptimizerKind kind) { return optimizer_types().at(static_cast<size_t>(kind)); }

const std::string& name_of(OptimizerKind kind) { return type_of(kind).name; }

std::vector<std::string> optimizer_names() {
  std::vector<std::string> names;
  names.reserve(optimizer_types().size());
  for (const OptimizerType& type : optimizer_types()) names.push_back(type.name);
  return names;
}

Json values_of_keys(const OptimizerSettings& settings) {
  Json values = Json::object();
  for (const OptimizerKey& key : type_of(settings.kind).keys) {
    std::visit([&](auto setting) { values[key.name] = settings.*setting; }, key.setting);
  }
  return values;
}

}  // namespace shoal::config
