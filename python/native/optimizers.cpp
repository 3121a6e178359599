// Binds the update rules, schedules and gradient statistics for optimizers and schedulers that Python steps.
#include <ATen/core/grad_mode.h>

#include "native/names.h"
#include "shoal/io/config/resolver.h"
#include "shoal/training/interop/wrapped_model.h"

namespace shoal::python {
namespace {

using config::OptimizerKind;
using Betas = std::pair<double, double>;

optim::Schedule resolve_schedule(const std::string& config_text, double lr, std::optional<double> muon_lr) {
  const config::OptimizerSettings optimizer{.kind = muon_lr ? OptimizerKind::Muon : OptimizerKind::AdamW,
                                            .lr = lr,
                                            .muon_lr = muon_lr.value_or(lr)};
  config::TrainFlags flags;
  flags.config = "the scheduler";
  flags.config_text = config_text;
  config::Resolver resolver(flags);
  require(!resolver.file().is_auto("scheduler.params.total_num_steps"),
          "scheduler.params.total_num_steps is \"auto\", and nothing has filled it; give a number");
  return {config::resolve_schedule(resolver, optimizer), optimizer, 0};
}

// One parameter group's rate and betas at each step.
class GroupSchedule {
 public:
  GroupSchedule(const std::string& config_text, double lr, std::optional<double> muon_lr, bool for_muon)
      : schedule_(resolve_schedule(config_text, lr, muon_lr)), for_muon_(for_muon) {}

  std::pair<double, Betas> at(int64_t steps_applied) const {
    const optim::Schedule::Values values = schedule_.at(steps_applied);
    return {for_muon_ ? values.muon_lr : values.lr, {values.beta1, values.beta2}};
  }

 private:
  optim::Schedule schedule_;
  bool for_muon_;
};

// Returns the names of the parameters that have gradients, and the clipping factor, which is empty if a
// gradient is not finite. It is collective, and does not change the gradients.
std::pair<std::vector<std::string>, std::optional<double>> gradient_stats(interop::WrappedModel& model,
                                                                          double max_norm) {
  const at::NoGradGuard no_graph;
  model.coordinator().reset();
  model.write_back_edits();
  model.gradients().complete();
  const zero::GradientStats found =
      model.engine().zero_optimizer().gradient_stats(model.gradients().factor(), max_norm);
  std::vector<std::string> names;
  for (const zero::ParamShard* shard : found.used) {
    shard->parameter().mark_used();
    names.push_back(shard->spec().name);
  }
  if (found.non_finite) return {names, std::nullopt};
  return {names, found.norm > 0 ? found.clipped_norm / found.norm : 1};
}

}  // namespace

void add_optimizers(py::module_& module) {
  module.def("gradient_stats", gradient_stats, WithoutGil());
  module.def("update_count",
             [](const interop::WrappedModel& model, size_t index) { return model.shard(index).steps; });
  // The update rule of one parameter group, with this step's settings.
  py::class_<optim::Optimizer>(module, "UpdateRule")
      .def(py::init([](const std::string& rule, const py::dict& group) {
        return optim::Optimizer::of_groups({{read_group(rule, group)}});
      }))
      .def("state_names", [](const optim::Optimizer& optimizer) { return optimizer.state_names({}); })
      .def("apply", &optim::Optimizer::update_tensor, WithoutGil());
  py::class_<GroupSchedule>(module, "Schedule")
      .def(py::init<const std::string&, double, std::optional<double>, bool>(), py::arg("config_text"),
           py::arg("lr"), py::arg("muon_lr"), py::arg("for_muon"))
      .def("at", &GroupSchedule::at);
}

}  // namespace shoal::python
