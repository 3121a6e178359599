#include <algorithm>
#include <cmath>

#include "shoal/core/strings.h"
#include "shoal/io/config/resolver.h"

namespace shoal::config {
namespace {

// Reads fp32, fp16 or bf16 under any of the names that PyTorch and DeepSpeed give it.
MaybeSourced<std::string> dtype_name(MaybeSourced<std::string> given) {
  static const std::vector<std::string> names = {"fp32", "fp16", "bf16"};
  if (!given) return given;
  std::string name = to_lower(given->value);
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  if (name == "float32" || name == "float") given->value = "fp32";
  if (name == "float16" || name == "half") given->value = "fp16";
  if (name == "bfloat16") given->value = "bf16";
  return one_of(given, names);
}

Sourced<std::string> choose_dtype(Resolver& resolver) {
  ConfigFile& file = resolver.file();
  const MaybeSourced<std::string> flag = dtype_name(from_flag("--dtype", resolver.flags().dtype));
  const MaybeSourced<bool> bf16 = file.read<bool>("bf16.enabled");
  const MaybeSourced<bool> fp16 = file.read<bool>("fp16.enabled");
  if (bf16 && fp16 && bf16->value && fp16->value) conflict(*bf16, *fp16);

  MaybeSourced<std::string> chosen = flag;
  for (const auto& [name, enabled] : {std::pair("bf16", bf16), std::pair("fp16", fp16)}) {
    if (enabled && flag && enabled->value != (flag->value == name)) conflict(*enabled, *flag);
    if (enabled && enabled->value) chosen = Sourced<std::string>{name, enabled->source};
  }
  if (chosen) return *chosen;
  if (!resolver.flags().config) return {"bf16", "default"};
  if (!bf16 && (file.is_auto("bf16.enabled") || file.is_auto("fp16.enabled"))) {
    return {"bf16", "default for \"auto\""};
  }
  return {"fp32", "default for a config that enables neither bf16 nor fp16"};
}

LossScaleSettings resolve_loss_scale(Resolver& resolver) {
  // The scale multiplies an fp32 loss, so it must fit in fp32.
  constexpr double kMaxPower = 127;
  constexpr Range kScales{.high = 0x1p127};
  LossScaleSettings scale;
  const Sourced<double> fixed = resolver.choose("fp16.loss_scale", 0.0, kScales);
  if (fixed.value > 0) {
    scale.initial_scale = resolver.show("loss_scale", fixed);
    resolver.file().mark_unused("fp16", "the loss scale is fixed");
    return scale;
  }
  scale.dynamic = true;
  resolver.show("loss_scale", Sourced<std::string>{"dynamic", fixed.source});
  int64_t power = 16;
  resolver.fill("fp16.initial_scale_power", power, {.high = kMaxPower});
  scale.initial_scale = std::exp2(power);
  resolver.fill("fp16.loss_scale_window", scale.window, {.low = 1});
  resolver.fill("fp16.hysteresis", scale.hysteresis);
  resolver.fill("fp16.consecutive_hysteresis", scale.consecutive_hysteresis);
  resolver.fill("fp16.min_loss_scale", scale.min_scale, {.high = scale.initial_scale});
  // With a minimum of 0, a diverged run would skip steps forever. 2^-24 is the smallest fp16 number.
  scale.min_scale = std::max(scale.min_scale, 0x1p-24);
  return scale;
}

}  // namespace

void resolve_precision(Resolver& resolver, TrainSettings& settings) {
  const Sourced<std::string> dtype = choose_dtype(resolver);
  const auto parameters = dtype_name(resolver.file().read<std::string>("data_types.param_dtype"));
  if (parameters && parameters->value != dtype.value) {
    reject(parameters->source, " is ", parameters->value, ", but training is in ", dtype.value, " (",
           dtype.source, "); remove the key, or make them agree");
  }
  resolver.show("dtype", dtype);
  settings.dtype = *dtype_named(dtype.value);
  if (settings.dtype == DType::Fp16) {
    settings.loss_scale = resolve_loss_scale(resolver);
  } else {
    resolver.file().mark_unused("fp16", "training is not in fp16");
  }
}

}  // namespace shoal::config
