#include "shoal/io/config/keys.h"

#include <algorithm>
#include <initializer_list>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/config/optimizers.h"

namespace shoal::config {
namespace {

constexpr std::string_view kFixedPool =
    "values stream through a fixed pool of buffers, and reads and writes always overlap with computation";
constexpr std::string_view kFp32Gradients = "gradients are always summed in fp32 and divided once";
constexpr std::string_view kOneImplementation = "Shoal has one implementation of each optimizer";
constexpr std::string_view kNoReport = "Shoal does not have these diagnostics";
constexpr std::string_view kPythonOnly = "they concern DeepSpeed's Python engine";
constexpr std::string_view kAlwaysWhole =
    "checkpoints and models are always saved whole, and load under any layout";
constexpr std::string_view kAlwaysSo = "Shoal always works this way";
constexpr std::string_view kAlwaysChecked =
    "the gradient norm is always taken, and a non-finite step skipped";
constexpr std::string_view kUseDtype = "remove it, and enable bf16 or fp16 for mixed precision";
constexpr std::string_view kFp32Masters = "remove it; master weights and optimizer state are kept in fp32";
constexpr std::string_view kRemove = "remove it to train without that feature";

using Names = std::initializer_list<const char*>;

// Builds the table's rows for one section.
class Rows {
 public:
  Rows(std::vector<Key>& keys, std::string section) : keys_(keys), section_(std::move(section)) {}

  Rows section(const char* name) {
    add({name}, {.kind = KeyKind::Section});
    return {keys_, join_path(section_, name)};
  }
  Rows enabling_section(const char* name) {
    add({name}, {.kind = KeyKind::Section, .enables = true});
    return Rows(keys_, join_path(section_, name)).applied({"enabled"});
  }
  Rows& applied(Names names) { return add(names, {.kind = KeyKind::Applied}); }
  Rows& no_effect(Names names, std::string_view reason) {
    return add(names, {.kind = KeyKind::NoEffect, .reason = reason});
  }
  Rows& unsupported(Names names, std::string_view remedy, std::vector<std::string> harmless = {"false", "0"},
                    std::string_view reason = kTurnedOff) {
    return add(
        names,
        {.kind = KeyKind::Unsupported, .reason = reason, .remedy = remedy, .harmless = std::move(harmless)});
  }
  Rows& feature(Names names, std::string_view remedy) {
    return add(names, {.kind = KeyKind::Feature, .reason = kTurnedOff, .remedy = remedy});
  }
  Rows& foreign(Names names, std::string_view remedy) {
    return add(names, {.kind = KeyKind::Foreign, .remedy = remedy});
  }

 private:
  Rows& add(Names names, Key key) {
    key.section = section_;
    for (const char* name : names) {
      key.name = name;
      keys_.push_back(key);
    }
    return *this;
  }

  std::vector<Key>& keys_;
  std::string section_;
};

void add_top_level(Rows& top) {
  top.applied({"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps",
               "gradient_clipping", "steps_per_print", "wall_clock_breakdown"})
      .no_effect({"communication_data_type", "seq_parallel_communication_data_type", "prescale_gradients",
                  "gradient_predivide_factor", "fp32_allreduce"},
                 kFp32Gradients)
      .no_effect({"zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"}, kOneImplementation)
      .no_effect({"memory_breakdown", "dump_state", "log_level", "flops_profiler", "comms_logger", "timers"},
                 kNoReport)
      .no_effect({"disable_python_gc", "compile", "graph_harvesting"}, kPythonOnly)
      .no_effect(
          {"sparse_gradients", "disable_allgather", "vocabulary_size", "use_data_before_expert_parallelism"},
          kTuningHint)
      .no_effect({"checkpoint"}, kAlwaysWhole)
      .no_effect({"deterministic_mode"},
                 "a rerun on the CPU always gives the same bits, and one on a GPU may not")
      .no_effect({"activation_checkpointing"}, "only the flag --activation-checkpointing turns it on")
      .unsupported({"gradient_allreduce_op"}, "remove it; gradients are averaged", {"mean"}, kAlwaysSo)
      .unsupported({"managed_gradient_accumulation"}, "remove it, and set gradient_accumulation_steps",
                   {"true"}, kAlwaysSo)
      .unsupported({"dataloader_drop_last"}, "remove it; a short last batch gives a correct update")
      .unsupported({"sequence_parallel_size"}, "remove it, and use ZeRO stage 3 to share memory", {"0", "1"})
      .unsupported({"pipeline"}, "remove it, and use ZeRO stage 3 to share memory")
      .unsupported({"sparse_attention", "quantization", "weight_quantization"}, kRemove)
      .feature({"expert_parallel"}, "remove it, and use ZeRO stage 3 to share memory")
      .feature({"fp8", "amp", "torch_autocast"}, kUseDtype)
      .feature({"wandb", "comet"}, "disable it, and use tensorboard, csv_monitor or metrics.jsonl")
      .feature({"autotuning", "elasticity"}, "remove it, and choose the batch size yourself")
      .feature({"nebula"}, "remove it, and save checkpoints with --save-every")
      .feature({"data_efficiency", "curriculum_learning", "progressive_layer_drop", "compression_training",
                "quantize_training", "eigenvalue", "hybrid_engine"},
               kRemove)
      .foreign({"gradient_checkpointing"}, "use the flag --activation-checkpointing")
      .foreign({"comms_config"}, "DeepSpeed's name is comms_logger")
      .foreign({"fp32"}, "a config that enables neither bf16 nor fp16 trains in fp32")
      // DeepSpeed has no such keys. They are accepted if they repeat the value that applies anyway.
      .applied({"max_grad_norm", "learning_rate"});
  top.section("aio")
      .applied({"block_size", "queue_depth"})
      .no_effect({"intra_op_parallelism", "thread_count", "single_submit", "overlap_events"},
                 "queue_depth alone decides how many requests are under way")
      .no_effect({"use_gds"}, "disk traffic always passes through host memory");
  top.section("tensorboard").applied({"enabled", "output_path", "job_name"});
  top.section("csv_monitor").applied({"enabled", "output_path", "job_name"});
}

void add_optimizer(Rows optimizer) {
  optimizer.applied({"type"}).no_effect({"legacy_fusion"}, kOneImplementation);
  Rows params = optimizer.section("params");
  std::set<std::string> own_keys;
  for (const OptimizerType& type : optimizer_types()) {
    for (const OptimizerKey& key : type.keys) {
      if (own_keys.insert(key.name).second) params.applied({key.name.c_str()});
    }
  }
  params
      .applied({"lr", "betas", "eps", "weight_decay", "adam_w_mode", "torch_adam", "muon_lr", "adam_lr",
                "ns_method"})
      .no_effect({"fused", "foreach", "capturable", "differentiable", "set_grad_none"}, kOneImplementation)
      .unsupported({"amsgrad", "maximize", "lr_decay", "initial_accumulator_value"}, kRemove)
      .unsupported({"ns_steps"}, "remove it; Muon takes 5 Newton-Schulz steps", {"5"}, kAlwaysSo)
      .unsupported({"fp32_optimizer_states"}, kFp32Masters, {"true"}, kAlwaysSo)
      .unsupported({"max_grad_norm"}, "use gradient_clipping at the top level");
}

void add_scheduler(Rows scheduler) {
  scheduler.applied({"type"})
      .section("params")
      .applied({"warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type", "total_num_steps",
                "warmup_min_ratio", "cos_min_ratio"})
      .applied({"cycle_min_lr", "cycle_max_lr", "cycle_first_step_size", "cycle_second_step_size",
                "cycle_first_stair_count", "cycle_second_stair_count", "decay_step_size", "decay_lr_rate",
                "cycle_momentum", "cycle_min_mom", "cycle_max_mom", "decay_mom_rate"})
      .applied({"lr_range_test_min_lr", "lr_range_test_step_size", "lr_range_test_step_rate",
                "lr_range_test_staircase"})
      .unsupported({"last_batch_iteration"}, "remove it; --resume continues a schedule", {"-1"});
}

void add_precision(Rows& top) {
  top.section("fp16")
      .applied({"enabled", "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis",
                "consecutive_hysteresis", "min_loss_scale"})
      .no_effect({"auto_cast", "opt_level", "fp16_opt_level"}, kPythonOnly)
      .unsupported({"fp16_master_weights_and_grads"}, kFp32Masters);
  top.section("bf16")
      .applied({"enabled"})
      .no_effect({"immediate_grad_update"}, kFp32Gradients)
      .no_effect({"loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis",
                  "consecutive_hysteresis", "min_loss_scale"},
                 "bf16 needs no loss scale")
      .no_effect({"auto_cast"}, kPythonOnly)
      .no_effect({"check_grad_overflow"}, kAlwaysChecked)
      .unsupported({"bf16_master_weights_and_grads", "bf16_optimizer_states"}, kFp32Masters);
  top.section("data_types")
      .applied({"param_dtype"})
      .no_effect({"grad_accum_dtype"}, kFp32Gradients)
      .unsupported({"buffer_dtype"}, "remove it; rotary tables are kept in fp32",
                   {"fp32", "float32", "float"}, kAlwaysSo)
      .unsupported({"keep_in_fp32_modules"}, "remove it, or train the whole model in fp32");
}

void add_offload(Rows& zero) {
  zero.applied({"cpu_offload", "cpu_offload_param"})
      .no_effect({"cpu_offload_use_pin_memory"}, "pin_memory replaced it, in DeepSpeed too");
  zero.section("offload_optimizer")
      .applied({"device", "nvme_path", "pin_memory", "buffer_count", "ratio", "super_offload",
                "cpuadam_cores_perc"})
      .no_effect({"pipeline_read", "pipeline_write"}, kFixedPool)
      .no_effect({"fast_init"}, kTuningHint);
  zero.section("offload_param")
      .applied({"device", "nvme_path", "pin_memory", "buffer_count"})
      .no_effect({"buffer_size", "max_in_cpu"}, kFixedPool);
  zero.enabling_section("zenflow").applied(
      {"topk_ratio", "select_strategy", "select_interval", "update_interval", "auto_ratio",
       "full_warm_up_rounds", "overlap_step", "offload", "pt_reserved_cores_perc", "steps_per_epoch"});
  zero.enabling_section("reflow").no_effect(
      {"main_thread_cores", "pin_main_thread", "enable_cpu_affinity", "main_thread_core_type",
       "worker_core_type", "bucketwise_worker_affinity", "h2d_chunk_size_mib", "num_threads",
       "bucketwise_cores_per_worker", "state_update_cores", "state_update_backward_cores"},
      "reflow runs as SuperOffload does, whose only setting is cpuadam_cores_perc");
}

void add_zero(Rows zero) {
  zero.applied({"stage", "stage3_prefetch_bucket_size"})
      .no_effect({"reduce_bucket_size", "allgather_bucket_size", "overlap_comm", "contiguous_gradients",
                  "reduce_scatter", "allgather_partitions", "use_multi_rank_bucket_allreduce",
                  "round_robin_gradients", "parameter_alignment", "sub_group_size", "leaf_module"},
                 kTuningHint)
      .no_effect(
          {"stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_param_persistence_threshold",
           "stage3_model_persistence_threshold", "stage3_module_granularity_threshold",
           "stage3_use_all_reduce_for_fetch_params", "stage3_allgather_sequential"},
          kTuningHint)
      .no_effect({"memory_efficient_linear", "save_muon_momentum_buffer_in_memory",
                  "retain_gpu_grad_partition_until_step", "zero_hpz_partition_size", "mics_shard_size",
                  "mics_hierarchical_params_gather"},
                 kTuningHint)
      .no_effect({"stage3_gather_16bit_weights_on_model_save", "load_from_fp32_weights", "elastic_checkpoint",
                  "pipeline_loading_checkpoint"},
                 kAlwaysWhole)
      .no_effect({"ignore_unused_parameters", "override_module_apply", "legacy_stage1"}, kPythonOnly)
      .no_effect({"log_trace_cache_warnings", "enable_sanity_checks"}, kNoReport)
      .no_effect({"compute_grad_norm"}, kAlwaysChecked)
      .unsupported({"zero_quantized_weights", "zero_quantized_nontrainable_weights",
                    "zero_quantized_gradients", "zeropp_loco_param"},
                   "remove it to communicate without ZeRO++ quantization");
  add_offload(zero);
}

void add_tensor_parallel(Rows parallel) {
  parallel.applied({"autotp_size", "preset_model", "vocab_parallel_lm_head", "vocab_parallel_embedding"})
      .no_effect({"tp_overlap_comm", "keep_module_on_host", "vocab_parallel_ce_backend"}, kTuningHint)
      .no_effect({"dtype"}, kPythonOnly);
  parallel.section("partition_config")
      .applied({"layer_specs", "use_default_specs", "strict_mode"})
      .no_effect({"tp_size", "embedding_partition_dim", "lm_head_patterns"}, kKnownLayouts);
  parallel.section("tp")
      .applied({"tp_size"})
      .no_effect({"tp_grain_size"}, kTuningHint)
      .no_effect({"mpu", "tp_group"}, kPythonOnly);
}

std::vector<Key> build_table() {
  std::vector<Key> keys;
  Rows top(keys, "");
  add_top_level(top);
  add_optimizer(top.section("optimizer"));
  add_scheduler(top.section("scheduler"));
  add_precision(top);
  add_zero(top.section("zero_optimization"));
  add_tensor_parallel(top.section("tensor_parallel"));
  return keys;
}

// Each deprecated name, and the current one.
constexpr std::pair<std::string_view, std::string_view> kOldSpellings[] = {
    {"bfloat16", "bf16"},
    {"stage3_gather_fp16_weights_on_model_save", "stage3_gather_16bit_weights_on_model_save"},
    {"cpu_offload_params", "cpu_offload_param"},
    {"tensor_parallel", "tp"},
};

bool is_name_of(const Key& key, std::string_view name) {
  constexpr std::string_view kOptionalPrefix = "stage3_";
  if (key.name == name) return true;
  if (key.name.starts_with(kOptionalPrefix) && key.name.substr(kOptionalPrefix.size()) == name) return true;
  return std::ranges::count(kOldSpellings, std::pair(name, std::string_view(key.name))) > 0;
}

// The keys and sections that affect the trained weights.
constexpr std::string_view kDecidingPaths[] = {"train_batch_size",
                                               "train_micro_batch_size_per_gpu",
                                               "gradient_accumulation_steps",
                                               "gradient_clipping",
                                               "gradient_allreduce_op",
                                               "dataloader_drop_last",
                                               "optimizer",
                                               "scheduler",
                                               "fp16",
                                               "bf16",
                                               "data_types",
                                               "torch_autocast",
                                               "zero_optimization.zenflow",
                                               "zero_optimization.zero_quantized_weights",
                                               "zero_optimization.zero_quantized_gradients",
                                               "progressive_layer_drop",
                                               "curriculum_learning",
                                               "data_efficiency",
                                               "compression_training",
                                               "quantize_training",
                                               "sparse_attention"};

// These names occur in many sections, so a misplaced one does not show what the user meant.
constexpr std::string_view kCommonNames[] = {"enabled", "type", "params", "offload"};

// The keys with this name in any section. Keys without an effect are returned only if there are no others.
std::vector<const Key*> keys_named(std::string_view name) {
  std::vector<const Key*> keys;
  for (const Key& key : all_keys()) {
    if (key.kind != KeyKind::Foreign && is_name_of(key, name)) keys.push_back(&key);
  }
  const auto has_no_effect = [](const Key* key) { return key->kind == KeyKind::NoEffect; };
  if (!std::ranges::all_of(keys, has_no_effect)) std::erase_if(keys, has_no_effect);
  return keys;
}

bool is_deciding(const Key* key) { return key->kind != KeyKind::NoEffect && decides_result(key->path()); }

// Names the sections that have a key of this name. Empty if there are too many, as for "enabled".
std::string sections_with(std::string_view name) {
  std::vector<std::string> sections;
  for (const Key* key : keys_named(name)) {
    sections.push_back(key->section.empty() ? "at the top level" : "in " + key->section);
  }
  return sections.size() > 2 ? "" : join(sections, " or ");
}

bool names_deciding_key(std::string_view name) {
  return std::ranges::count(kCommonNames, name) == 0 && std::ranges::any_of(keys_named(name), is_deciding);
}

bool holds_deciding_key(const Json& value) {
  if (!value.is_object()) return false;
  const auto members = value.items();
  return std::any_of(members.begin(), members.end(), [](const auto& member) {
    return names_deciding_key(member.key()) || holds_deciding_key(member.value());
  });
}

std::optional<std::string> nearest_name(std::string_view name, std::optional<std::string_view> section) {
  std::vector<std::string> names;
  for (const Key& key : all_keys()) {
    if (key.kind != KeyKind::Foreign && (!section || key.section == *section)) {
      names.push_back(key.name);
    }
  }
  return closest_match(name, names);
}

}  // namespace

std::string Key::path() const { return join_path(section, name); }

const std::vector<Key>& all_keys() {
  static const std::vector<Key> keys = build_table();
  return keys;
}

const Key* find_key(std::string_view section, std::string_view name) {
  for (const Key& key : all_keys()) {
    if (key.section == section && is_name_of(key, name)) return &key;
  }
  return nullptr;
}

bool decides_result(std::string_view path) {
  return std::ranges::any_of(kDecidingPaths,
                             [&](std::string_view section) { return is_within(path, section); });
}

Suggestion suggest_key(std::string_view section, std::string_view name, const Json& value) {
  // Any short word is close to some key, so the match is trusted only if the value has an "enabled" switch.
  constexpr size_t kShortestSureName = 6;
  const bool is_sure = name.size() >= kShortestSureName || value.contains("enabled");
  const bool holds = holds_deciding_key(value);
  if (const std::string sections = sections_with(name); !sections.empty()) {
    return {"it belongs " + sections, holds || names_deciding_key(name)};
  }
  if (name.find('.') != std::string_view::npos) {
    return {"write nested sections, not a name with dots", decides_result(join_path(section, name)), true};
  }
  if (const auto near = nearest_name(name, section)) {
    return {concat("did you mean ", *near, "?"), is_sure && (holds || is_deciding(find_key(section, *near))),
            true};
  }
  if (value.is_object()) {
    std::vector<std::string> moves;
    for (const auto& [child, ignored] : value.items()) {
      if (const std::string sections = sections_with(child); !sections.empty()) {
        moves.push_back(concat(child, " belongs ", sections));
      }
    }
    if (!moves.empty()) return {join(moves), holds};
  }
  const auto far = nearest_name(name, std::nullopt);
  if (!far || sections_with(*far).empty()) return {"", holds};
  return {concat("did you mean ", *far, " ", sections_with(*far), "?"),
          holds || (is_sure && names_deciding_key(*far))};
}

bool is_within(std::string_view path, std::string_view section) {
  return path == section || path.starts_with(concat(section, "."));
}

std::string join_path(std::string_view section, std::string_view name) {
  return concat(section, section.empty() ? "" : ".", name);
}

}  // namespace shoal::config
