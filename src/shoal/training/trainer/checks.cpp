#include "shoal/training/trainer/checks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/rank_environment.h"
#include "shoal/core/resources.h"
#include "shoal/training/memory/fit.h"

namespace shoal::trainer {
namespace {

// The share of the installed memory that a run's own choice of micro-batch may fill.
constexpr double kShareOfHost = 0.75, kShareOfGpu = 0.9;

// Sets the job's ranks per host and threads, and returns the free memory and disk space of the tightest host.
// Every rank gets the same answer.
memory::Capacity measure_hosts(memory::Job& job, const fs::path& output, comm::Communicator& world) {
  memory::Capacity capacity = memory::disk_capacity(job.settings.offload, output);
  const double local_ranks = rank_from_environment().value_or(RankInfo()).local_size;
  const std::optional<accelerator::DeviceMemory> gpu = accelerator::device_memory();
  // The plan includes the program itself, which is resident already. Values are negated where the minimum is
  // wanted, so that one Max reduction serves all.
  std::array<double, 6> most = {-(available_bytes() / local_ranks + resident_bytes()),
                                -(gpu ? gpu->available : memory::Capacity::kUnlimited),
                                -capacity.disk / local_ranks,
                                capacity.disk_is_memory ? 1.0 : 0.0,
                                local_ranks,
                                static_cast<double>(thread_count())};
  comm::all_reduce_numbers<double>(world, most, comm::Reduction::Max, "checking the memory");
  job.ranks_per_host = static_cast<int>(most[4]);
  job.threads = static_cast<int>(most[5]);
  return {-most[0] * most[4], -most[1], -most[2] * most[4], capacity.swap_folder, most[3] != 0};
}

// Returns the installed memory of the smallest host and GPU, less the share that is left to other programs.
memory::Capacity installed_memory(comm::Communicator& world) {
  const std::optional<accelerator::DeviceMemory> gpu = accelerator::device_memory();
  std::array<double, 2> most = {-kShareOfHost * total_bytes(),
                                -(gpu ? kShareOfGpu * gpu->total : memory::Capacity::kUnlimited)};
  comm::all_reduce_numbers<double>(world, most, comm::Reduction::Max, "sizing the micro-batches");
  return {.host = -most[0], .device = -most[1]};
}

// A glob or rule may name tensors that only the weight files have, and then there is no inventory. If it is
// really wrong, opening those files will report it.
std::optional<memory::Inventory> take_inventory(const models::ModelMetadata& model,
                                                const config::TrainSettings& settings,
                                                data::ObjectiveKind objective) {
  try {
    return memory::Inventory(model, settings, objective, !accelerator::device().is_cpu(), /*quiet=*/true);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

memory::Job job_of(const TrainOptions& options, const config::TrainSettings& settings,
                   const memory::Inventory& model, const data::Dataset& data, int ranks) {
  memory::Job job{
      settings,
      options.activation_checkpointing,
      {static_cast<double>(data.longest_row()), data.mean_row(), static_cast<double>(data.size())},
      ranks};
  if (data.objective() == data::ObjectiveKind::Grpo) {
    const ObjectiveOptions& grpo = options.objective;
    memory::set_sampling(model, {grpo.generations, grpo.max_new_tokens, grpo.beta > 0, job.rows}, job);
  }
  if (data.objective() != data::ObjectiveKind::Dpo || model.shares_prompts) return job;
  // Each reply has its own copy of the prompt, which the data set counts once.
  for (int64_t row = 0; row < data.size(); ++row) {
    const auto prompt = static_cast<double>(data.lengths(row).prompt);
    job.rows.longest = std::max(job.rows.longest, static_cast<double>(data.tokens(row)) + prompt);
    job.rows.typical += prompt / job.rows.count;
  }
  if (auto& step_tokens = job.settings.batch_tokens) {
    step_tokens = std::llround(static_cast<double>(*step_tokens) * job.rows.typical / data.mean_row());
  }
  return job;
}

std::string describe_remedy(const memory::Inventory& model, memory::Job job, const memory::Capacity& capacity,
                            const config::TrainFlags& flags) {
  job.rows.typical = job.rows.longest;  // The advice must hold for any order of the rows.
  const std::optional<memory::Choice> choice = memory::fastest_that_fits(model, job, capacity);
  if (!choice) return memory::explain_no_fit(model, job, capacity);
  const bool replaces_flags = flags.zero_stage || flags.micro_batch || flags.grad_accum;
  const std::optional<int64_t>& tokens = choice->job.settings.micro_batch_tokens;
  return concat("It would fit with ", tokens ? concat("--micro-batch-tokens ", *tokens, " and ") : "",
                choice->job.activation_checkpointing ? "--activation-checkpointing and " : "",
                "this as its --config",
                replaces_flags ? ", in place of --zero-stage, --micro-batch and --grad-accum" : "", ":\n  ",
                memory::ds_config_for(*choice, flags).dump(-1, ' ', false, Json::error_handler_t::replace));
}

// Tokens that pretraining never saw all get the same gradients, so their rows of the output layer end up
// nearly equal, or at zero. A token that is added later starts at the mean of all rows. The model cannot
// learn to prefer such a token while that layer is frozen. A row counts as untrained within this distance of
// another row, zero or the mean, relative to a typical row's norm. <|im_end|> is 0.015 from its nearest in
// SmolLM2-135M, and 0.14 after instruction tuning.
constexpr double kUntrainedDistance = 0.05;

constexpr int64_t kElementsAtOnce = 1 << 18;

layout::TensorSpec whole_head(const models::Model& model) {
  return model.parameters().find(model.config().head_weight())->unsplit();
}

// Each rank reads a share of the rows.
bool looks_untrained(const models::Model& model, const layout::TensorSpec& head, int64_t token,
                     comm::Communicator& world) {
  const int64_t rows = head.shape[0], width = head.shape[1];
  const auto read_rows = [&](int64_t begin, int64_t end) {
    return model.read_rows(head, {begin, end}).to(at::kFloat);
  };
  const at::Tensor own = read_rows(token, token + 1);
  auto nearest = own.square().sum().item<double>();  // Squared, as `lengths` are.
  double lengths = 0;
  at::Tensor sum = at::zeros_like(own, at::kDouble);
  const int64_t step = std::max<int64_t>(1, kElementsAtOnce / width);
  for (int64_t first = step * world.rank(); first < rows; first += step * world.size()) {
    const at::Tensor others = read_rows(first, std::min(rows, first + step));
    lengths += others.square().sum().item<double>();
    sum += others.sum(0);
    const at::Tensor distances = (others - own).square_().sum(1);
    if (token >= first && token < first + step) {
      distances[token - first].fill_(std::numeric_limits<float>::infinity());
    }
    nearest = std::min(nearest, distances.min().item<double>());
  }
  constexpr const char* kWhat = "checking the end token";
  lengths = comm::all_reduce_number(world, lengths, comm::Reduction::Sum, kWhat);
  world.all_reduce(sum, comm::Reduction::Sum, kWhat);
  nearest = std::min(nearest, (sum / rows - own).square().sum().item<double>());
  nearest = -comm::all_reduce_number(world, -nearest, comm::Reduction::Max, kWhat);
  return nearest < kUntrainedDistance * kUntrainedDistance * lengths / static_cast<double>(rows);
}

// transformers initializes the padding token's row to zero, and any training of the output layer moves it. A
// zero row therefore means a model with random weights, as in a trial run, which deserves only a warning.
bool is_new_padding(const models::Model& model, const layout::TensorSpec& head, int64_t token) {
  return token == model.config().padding_id && !model.read_rows(head, {token, token + 1}).any().item<bool>();
}

}  // namespace

int64_t choose_micro_batch_tokens(const TrainOptions& options, const config::TrainSettings& settings,
                                  const models::ModelMetadata& model, const data::Dataset& data,
                                  comm::Communicator& world) {
  const std::optional<memory::Inventory> inventory = take_inventory(model, settings, data.objective());
  if (!inventory) return settings.micro_batch_tokens.value_or(data.longest_row());
  memory::Job job = job_of(options, settings, *inventory, data, world.size());
  measure_hosts(job, options.output, world);  // Only for the ranks per host and the threads.
  // The user's own size is not lowered to fit. The memory check judges it.
  const memory::Capacity capacity =
      settings.micro_batch_tokens ? memory::Capacity() : installed_memory(world);
  return memory::fitting_micro_batch_tokens(*inventory, job, capacity);
}

void check_memory(const TrainOptions& options, const config::TrainSettings& settings,
                  const models::ModelMetadata& model, const data::Dataset& data, comm::Communicator& world) {
  const std::optional<memory::Inventory> inventory = take_inventory(model, settings, data.objective());
  if (!inventory) return;
  memory::Job job = job_of(options, settings, *inventory, data, world.size());
  if (options.steps == 0) job.rows = {};
  const memory::Capacity capacity = measure_hosts(job, options.output, world);
  const memory::Footprint footprint = memory::predict(*inventory, job, capacity);
  if (const auto shortage = memory::find_shortage(footprint, job, capacity, memory::kRefusalMargin)) {
    reject("this run needs ", *shortage, ".\n", describe_remedy(*inventory, job, capacity, options.flags),
           "\n`shoal plan` shows where the memory goes, and --no-memory-check starts the run anyway.");
  }
  if (const auto shortage = memory::find_shortage(footprint, job, capacity, 1)) {
    log_warning("this run may not fit: it needs about ", *shortage);
  }
}

void check_end_tokens(const models::Model& model, const data::Dataset& data, comm::Communicator& world) {
  if (const auto fault = data.never_ending_replies()) reject(*fault);
  const layout::TensorSpec head = whole_head(model);
  const nn::Adapter* adapter = model.parameters().adapter();
  if (head.trainable || (adapter != nullptr && adapter->factors_of(head.name) != nullptr)) return;
  const nn::TokenRows* trained = adapter == nullptr ? nullptr : adapter->token_rows_of(head.name);
  const auto stays_untrained = [&](int64_t token) {
    return (trained == nullptr || std::ranges::count(trained->ids, token) == 0) &&
           looks_untrained(model, head, token, world);
  };
  const std::string cause =
      concat(", which looks untrained in this model, and ", head.name,
             " is frozen, so the result may never stop generating; ",
             model.parameters().lora() ? "add --lora-train-full lm_head" : "narrow --freeze",
             ", or start from an instruction-tuned model");
  for (const int32_t token : data.end_tokens()) {
    if (!stays_untrained(token)) continue;
    const std::string fault = concat("rows end with the token ", data.describe_token(token), cause);
    require(is_new_padding(model, head, token), fault);
    log_warning(fault);
  }
  const std::optional<int32_t> last = data.usual_last_id();
  if (last && stays_untrained(*last)) log_warning("the rows end with token ", *last, cause);
}

}  // namespace shoal::trainer
