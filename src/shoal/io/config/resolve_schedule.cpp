#include <span>

#include "shoal/io/config/resolver.h"

namespace shoal::config {
namespace {

// In the order of ScheduleKind. --schedule accepts the first three, and scheduler.type the rest.
const std::vector<std::string> kScheduleNames = {
    "constant", "linear", "cosine", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest"};
constexpr size_t kFlagNames = 3;

constexpr Range kSteps{.high = 1e15};
constexpr Range kPositiveSteps{.low = 1, .high = kSteps.high};

std::string scheduler_param(std::string_view name) { return join_path("scheduler.params", name); }

class ScheduleResolver {
 public:
  ScheduleResolver(Resolver& resolver, const OptimizerSettings& optimizer)
      : resolver_(resolver),
        file_(resolver.file()),
        optimizer_(optimizer),
        ratio_flag_(from_flag("--warmup-ratio", resolver.flags().warmup_ratio, kFraction)),
        steps_flag_(from_flag("--warmup-steps", resolver.flags().warmup_steps, kSteps)) {
    require(!ratio_flag_ || !steps_flag_, "--warmup-ratio and --warmup-steps are both given; remove one");
  }

  ScheduleSettings resolve() {
    const Sourced<std::string> name = choose_name();
    schedule_.kind = enum_named<ScheduleKind>(kScheduleNames, name.value);
    switch (schedule_.kind) {
      case ScheduleKind::Constant:
      case ScheduleKind::Linear:
      case ScheduleKind::Cosine:
        if (steps_flag_) {
          schedule_.warmup_steps = resolver_.show("warmup_num_steps", *steps_flag_);
        } else {
          schedule_.warmup_ratio =
              resolver_.show("warmup_ratio", ratio_flag_.value_or(Sourced<double>{0, "default"}));
        }
        break;
      case ScheduleKind::Warmup:
      case ScheduleKind::WarmupDecay:
        resolve_warmup();
        resolve_warmup_rates();
        break;
      case ScheduleKind::WarmupCosine:
        resolve_warmup();
        resolver_.fill(scheduler_param("warmup_min_ratio"), schedule_.warmup_min_ratio, kFraction);
        resolver_.fill(scheduler_param("cos_min_ratio"), schedule_.cos_min_ratio, kFraction);
        break;
      case ScheduleKind::OneCycle:
        refuse_warmup_flags(name);
        resolve_cycle();
        resolve_cycle_momentum();
        break;
      case ScheduleKind::RangeTest:
        refuse_warmup_flags(name);
        resolve_range_test();
        break;
    }
    file_.refuse_unread("scheduler.params", "the schedule " + name.value);
    return schedule_;
  }

 private:
  Sourced<std::string> choose_name() {
    const std::span<const std::string> names(kScheduleNames);
    const auto key = one_of(file_.read<std::string>("scheduler.type"), names.subspan(kFlagNames));
    const auto flag = one_of(from_flag("--schedule", resolver_.flags().schedule), names.first(kFlagNames));
    require(key || flag || !file_.has("scheduler.params"),
            "the config's scheduler has params but no type; add one, such as \"WarmupDecayLR\"");
    Sourced<std::string> name =
        resolver_.or_default(key_or_flag(key, flag), "scheduler.type", kScheduleNames[0]);
    resolver_.show("schedule", name);
    return name;
  }

  void refuse_warmup_flags(const Sourced<std::string>& name) const {
    if (ratio_flag_) conflict(name, *ratio_flag_);
    if (steps_flag_) conflict(name, *steps_flag_);
  }

  void resolve_warmup() {
    const std::string key = scheduler_param("warmup_num_steps");
    const MaybeSourced<int64_t> steps = key_or_flag(file_.read<int64_t>(key, kSteps), steps_flag_);
    if (steps && ratio_flag_) conflict(*steps, *ratio_flag_);
    if (ratio_flag_ || (!steps && file_.is_auto(key))) {
      Sourced<double> ratio = resolver_.or_default(ratio_flag_, key, 0.0);
      ratio.source += ", but at least 2 steps";
      schedule_.warmup_ratio = resolver_.show("warmup_ratio", ratio);
    } else {
      schedule_.warmup_steps =
          resolver_.show("warmup_num_steps", resolver_.or_default<int64_t>(steps, key, 1000));
    }

    resolver_.fill_enum(scheduler_param("warmup_type"), schedule_.warmup_type, {"log", "linear"});

    if (schedule_.kind == ScheduleKind::Warmup) return;
    if (const MaybeSourced<int64_t> total =
            file_.read<int64_t>(scheduler_param("total_num_steps"), kPositiveSteps)) {
      schedule_.total_steps = resolver_.show("total_num_steps", *total);
    } else {
      resolver_.show("total_num_steps", Sourced<std::string>{"auto", "the length of the run"});
    }
  }

  void resolve_warmup_rates() {
    constexpr double kDecayDefault = 1e-3;
    resolver_.fill(scheduler_param("warmup_min_lr"), schedule_.min_lr);
    MaybeSourced<double> peak = own_rate("warmup_max_lr");
    if (schedule_.kind == ScheduleKind::WarmupDecay && is_left_out("warmup_max_lr")) {
      peak = Sourced<double>{kDecayDefault, "WarmupDecayLR's default warmup_max_lr"};
      require(is_optimizer_rate(kDecayDefault), "WarmupDecayLR has no ", scheduler_param("warmup_max_lr"),
              ", and DeepSpeed would replace the optimizer's rate of ", number_text(optimizer_.lr), " with ",
              kDecayDefault, "; set it to the peak that you want, or to \"auto\" for the optimizer's");
    }
    set_peak("warmup_max_lr", peak);
  }

  void resolve_cycle() {
    require(file_.has(scheduler_param("cycle_min_lr")), "OneCycle needs ", scheduler_param("cycle_min_lr"));
    require(!is_left_out("cycle_max_lr"), "OneCycle needs ", scheduler_param("cycle_max_lr"), " or --lr");
    resolver_.fill(scheduler_param("cycle_min_lr"), schedule_.min_lr);
    set_peak("cycle_max_lr", own_rate("cycle_max_lr"));
    OneCycleSettings& cycle = schedule_.cycle;
    resolver_.fill(scheduler_param("cycle_first_step_size"), cycle.first_steps, kPositiveSteps);
    cycle.second_steps = cycle.first_steps;
    resolver_.fill(scheduler_param("cycle_second_step_size"), cycle.second_steps, kSteps);
    resolver_.fill(scheduler_param("cycle_first_stair_count"), cycle.first_stairs, kSteps);
    cycle.second_stairs = cycle.first_stairs;
    resolver_.fill(scheduler_param("cycle_second_stair_count"), cycle.second_stairs, kSteps);
    resolver_.fill(scheduler_param("decay_step_size"), cycle.decay_steps, kSteps);
    resolver_.fill(scheduler_param("decay_lr_rate"), cycle.decay_lr_rate);
  }

  void resolve_cycle_momentum() {
    OneCycleSettings& cycle = schedule_.cycle;
    // DeepSpeed cycles the betas, and only when every parameter has them.
    const bool has_betas = type_of(optimizer_.kind).has_betas && optimizer_.kind != OptimizerKind::Muon;
    cycle.cycle_momentum = has_betas;
    if (has_betas) {
      resolver_.fill(scheduler_param("cycle_momentum"), cycle.cycle_momentum);
    } else {
      file_.mark_unused(scheduler_param("cycle_momentum"), "momentum is not cycled");
    }
    if (!cycle.cycle_momentum) {
      for (const char* name : {"cycle_min_mom", "cycle_max_mom", "decay_mom_rate"}) {
        file_.mark_unused(scheduler_param(name), "momentum is not cycled");
      }
      return;
    }
    resolver_.fill(scheduler_param("cycle_min_mom"), cycle.min_momentum, kBelowOne);
    resolver_.fill(scheduler_param("cycle_max_mom"), cycle.max_momentum, kBelowOne);
    resolver_.fill(scheduler_param("decay_mom_rate"), cycle.decay_momentum_rate);
    file_.mark_unused("optimizer.params.betas", "OneCycle sets the first beta, and makes the second 0.99");
  }

  void resolve_range_test() {
    constexpr std::string_view kStart = "lr_range_test_min_lr";
    const MaybeSourced<double> start =
        is_left_out(kStart) ? Sourced<double>{1e-3, "default"} : own_rate(kStart);
    schedule_.min_lr = optimizer_.lr;
    if (start) schedule_.min_lr = resolver_.show(kStart, *start) * adopt_rate(*start);
    RangeTestSettings& test = schedule_.range_test;
    resolver_.fill(scheduler_param("lr_range_test_step_size"), test.step_size, kPositiveSteps);
    resolver_.fill(scheduler_param("lr_range_test_step_rate"), test.step_rate);
    resolver_.fill(scheduler_param("lr_range_test_staircase"), test.staircase);
  }

  // Whether neither the file nor --lr sets this learning rate of the scheduler.
  bool is_left_out(std::string_view name) const {
    return !file_.has(scheduler_param(name)) && !resolver_.flags().lr;
  }

  // A scheduler's rate, which overrides the optimizer's. Empty if the optimizer's applies, as with --lr.
  MaybeSourced<double> own_rate(std::string_view name) {
    MaybeSourced<double> rate = file_.read<double>(scheduler_param(name));
    key_or_flag(rate, from_flag("--lr", resolver_.flags().lr));
    return rate;
  }

  bool is_optimizer_rate(double rate) const {
    return rate == optimizer_.lr || (optimizer_.kind == OptimizerKind::Muon && rate == optimizer_.muon_lr);
  }

  void set_peak(std::string_view name, const MaybeSourced<double>& peak) {
    if (!peak) return;
    const double scale = adopt_rate(*peak);
    schedule_.max_lr = resolver_.show(name, *peak) * scale;
    schedule_.min_lr *= scale;
  }

  // Lets a scheduler's rate override the optimizer's. Returns the factor that converts the scheduler's rates
  // to the scale of OptimizerSettings::lr. With Muon, the rate is read as muon_lr unless it equals adam_lr.
  // muon_lr is usually much larger, so the opposite guess could multiply it a hundredfold.
  double adopt_rate(const Sourced<double>& rate) {
    if (optimizer_.kind != OptimizerKind::Muon || optimizer_.lr == optimizer_.muon_lr) {
      if (rate.value != optimizer_.lr)
        file_.mark_unused("optimizer.params.lr", "the scheduler sets the rate");
      return 1;
    }
    require(optimizer_.lr > 0 && optimizer_.muon_lr > 0, rate.source,
            " cannot scale muon_lr and adam_lr while one is 0; set it to \"auto\"");
    if (rate.value == optimizer_.lr) return 1;
    const double scale = optimizer_.lr / optimizer_.muon_lr;
    if (rate.value != optimizer_.muon_lr) {
      file_.warn(concat(rate.source, " is neither muon_lr nor adam_lr, so Muon gets ", rate.value,
                        " and AdamW, in proportion, ", rate.value * scale,
                        "; set it to \"auto\" to keep both"));
    }
    return scale;
  }

  Resolver& resolver_;
  ConfigFile& file_;
  const OptimizerSettings& optimizer_;
  MaybeSourced<double> ratio_flag_;
  const MaybeSourced<int64_t> steps_flag_;
  ScheduleSettings schedule_;
};

}  // namespace

ScheduleSettings resolve_schedule(Resolver& resolver, const OptimizerSettings& optimizer) {
  return ScheduleResolver(resolver, optimizer).resolve();
}

}  // namespace shoal::config
