#include "shoal/training/memory/footprint.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "shoal/backend/comm/local/region.h"
#include "shoal/backend/ops/head_loss.h"
#include "shoal/core/parallel.h"
#include "shoal/inference/limits.h"
#include "shoal/training/zero/update.h"

namespace shoal::memory {
namespace {

using config::Tier;
using nn::kFp32Bytes;
using Unit = Inventory::Unit;

constexpr double kMiB = 1 << 20;

// Fixed costs: LibTorch and the program after one step, each thread's matrix buffers, and a GPU's runtime.
constexpr double kProgramBytes = 58 * kMiB;
constexpr double kThreadBytes = 3 * kMiB;
constexpr double kGpuRuntimeBytes = 1024 * kMiB;

// The memory in use at one point of a step, on top of the weights, gradients and optimizer state.
struct Transient {
  double activations = 0;
  double buffers = 0;

  void raise_to(const Transient& other) {
    if (other.activations + other.buffers > activations + buffers) *this = other;
  }
};

class FootprintCalculator {
 public:
  FootprintCalculator(const Inventory& model, const Job& job)
      : model_(model),
        job_(job),
        policy_(policy_of(model, job)),
        optimizer_(job.settings.optimizer),
        gathered_(model.units.size()),
        unreduced_(model.units.size() + 1),
        tokens_(tokens_of(model, job)),
        pairs_(job.sampling
                   ? tokens_ * (job.sampling->prompts.longest + job.sampling->max_new_tokens)
                   : std::pow(job.rows.longest, 2) + (tokens_ - job.rows.longest) * job.rows.typical) {}

  Footprint predict(const Capacity& capacity) {
    const std::vector<Tier> tiers = policy_.state_tiers(model_.trainable_parameters);
    for (size_t unit = 0; unit < tiers.size(); ++unit) add_model_state(unit, tiers[unit]);
    in(Tier::Device, result_.weights) += model_.packed_bytes;
    Transient peak = forward_backward_peak();
    peak.buffers += model_.dequantized_bytes;
    peak.raise_to({.buffers = orthogonalizing_bytes()});
    in(Tier::Device, result_.activations) += peak.activations;
    in(Tier::Device, result_.buffers) += peak.buffers;
    result_.buffers.host += policy_.swap_buffer_bytes();
    result_.program.host = program_bytes();
    if (job_.sampling) add_sampler(*job_.sampling, peak.activations + peak.buffers, capacity);
    return result_;
  }

 private:
  double& in(Tier tier, Bytes& bytes) const {
    if (tier == Tier::Disk) return bytes.disk;
    return tier == Tier::Device && policy_.on_gpu ? bytes.device : bytes.host;
  }

  // Each tensor follows the policy of its own buffer. Unsharded weights and gradients that the policy frees
  // count only while their unit runs.
  void add_model_state(size_t unit, Tier tier) {
    // Bytes are summed before they are divided among the shards, so that the result is exact.
    std::map<std::pair<double*, int>, double> totals;
    for (const auto& [spec, elements] : model_.units[unit].tensors) {
      const zero::Policy own = policy_.for_buffer(policy_.key_of(spec));
      const int shards = own.shards();
      const double weights = bytes_of(own.dtype) * elements, fp32 = kFp32Bytes * elements;
      totals[{&in(own.offload.weights.tier, result_.weights), own.keep_weights ? 1 : shards}] += weights;
      if (!own.keep_weights) gathered_[unit] += weights;
      if (!spec.trainable) continue;

      (own.keep_gradients ? in(Tier::Device, result_.gradients) : unreduced_[unit]) += fp32;
      if (own.offloads_gradients(tier) || !own.keep_gradients) {
        totals[{&in(own.offloads_gradients(tier) ? tier : Tier::Device, result_.gradients), shards}] += fp32;
      }

      const zero::ParamShard::StateSpec state = zero::state_spec_of(spec, own, tier, optimizer_);
      const double arrays =
          (state.master ? 1 : 0) + state.state_names.size() + (state.speculative ? 1 + state.rule_states : 0);
      in(tier, result_.optimizer) += arrays * fp32 / shards;
      if (state.state_names.size() > state.rule_states) add_important_columns(elements / shards);
    }
    for (const auto& [place, bytes] : totals) *place.first += bytes / place.second;
  }

  // For each important element, ZenFlow stores an index, a master weight and two moments, and on a GPU a
  // gradient.
  void add_important_columns(double elements) {
    const config::ZenFlowSettings& zenflow = *policy_.offload.zenflow;
    const double important = zenflow.important_share * elements;
    in(Tier::Device, result_.optimizer) +=
        (sizeof(int64_t) + (policy_.on_gpu ? 2 : 1) * kFp32Bytes) * important;
    in(zenflow.offload_moments ? Tier::Host : Tier::Device, result_.optimizer) += 2 * kFp32Bytes * important;
  }

  // This follows zero::ParamCoordinator. The root unit stays gathered throughout. Backward holds the weights
  // of a layer and of the prefetched one, and the gradients of that layer and of the one that is still being
  // reduced.
  Transient forward_backward_peak() const {
    const nn::Activations& root = model_.units.front().activations;
    const double root_buffers = gathered_[0] + unreduced_[0];
    const double input = bytes_of(model_.activation_dtype) * model_.hidden_size * tokens_;
    double kept = root.saved.at(tokens_, pairs_);
    // The embeddings' backward comes last, when the layers have freed what they saved.
    Transient peak{kept + root.scratch.per_token * tokens_, root_buffers};
    for (size_t block = 1; block < model_.units.size(); ++block) {
      const Unit& unit = model_.units[block];
      const double own = unit.activations.saved.at(tokens_, pairs_);
      const double scratch = unit.activations.scratch.at(tokens_, pairs_);
      const double weights = gathered_[block] * (job_.settings.prefetch ? 2 : 1);
      const double gradients = unit.has_backward ? unreduced_[block] + unreduced_[block + 1] : 0;
      peak.raise_to({kept + scratch + (unit.has_backward ? own : 0), root_buffers + weights + gradients});
      if (unit.has_backward) kept += job_.activation_checkpointing ? input : own;
    }
    // The loss holds the logits of one chunk of tokens. A GPU also takes their softmax out of place, and
    // later rounds them to 16 bits to compute the head's gradient.
    const double most = policy_.on_gpu ? ops::kLibraryChunkTokens : ops::kChunkTokens;
    const double logits = kFp32Bytes * (tokens_ / std::max(1.0, std::ceil(tokens_ / most))) * model_.head_ids;
    const double beside = policy_.on_gpu ? std::max(logits, logits / 2 + root.scratch.fixed) : 0;
    peak.raise_to({kept, root_buffers + model_.logit_chunks * logits + beside});
    return peak;
  }

  // Muon gathers a batch of full matrices, through two buffers of that size if other ranks hold shards of
  // them. On each thread, the Newton-Schulz iteration then has two copies of a matrix and five of its Gram
  // matrix.
  double orthogonalizing_bytes() const {
    double peak = 0, all = 0;
    for (const Unit& unit : model_.units) all += unit.trainable * policy_.mesh.size(layout::Axis::Tensor);
    for (const Unit& unit : model_.units) {
      for (const auto& [spec, elements] : unit.tensors) {
        if (!spec.trainable || optimizer_.rule(spec, {}, 1).postprocess != optim::Postprocess::Orthogonalize)
          continue;
        const double matrix = spec.whole_elements();
        const double side = std::ranges::min(spec.whole_shape());
        const double window = std::max(matrix, std::min<double>(zero::kWindowElements, all / job_.ranks));
        const double at_once = policy_.on_gpu || window / matrix < job_.threads ? 1 : job_.threads;
        const double exchange = 2 * window * (job_.ranks - 1) / job_.ranks;
        peak = std::max(peak,
                        kFp32Bytes * (window + std::max(exchange, at_once * (2 * matrix + 5 * side * side))));
      }
    }
    return peak;
  }

  // The sampler frees everything before the trainer's pass, so the two use the same `training_bytes` in turn.
  // The exception is the CPU's KV cache, which is mapped beside the pages that the host arena keeps.
  void add_sampler(const Sampling& sampling, double training_bytes, const Capacity& capacity) {
    if (sampling.needs_reference && !model_.is_own_reference) {
      in(Tier::Device, result_.weights) += model_.packed_bytes + model_.repacked_bytes;
    }
    const double data_ranks = policy_.mesh.size(layout::kDataAxes);
    const double prompts = std::min(static_cast<double>(job_.settings.micro_batch) * job_.settings.grad_accum,
                                    std::ceil(sampling.prompts.count / data_ranks));
    const inference::Limits limits = sampler_limits(capacity);
    const double sequences = std::min<double>(limits.sequences, prompts * sampling.generations);
    const double cache = cache_bytes(sampling, sequences, limits);

    // A pass holds one layer's tensors at a time, and a row of logits for each sequence.
    const double tokens =
        std::min<double>(limits.prompt_budget, prompts * sampling.prompts.longest + sequences);
    double layer = 0;
    for (size_t unit = 1; unit < model_.units.size(); ++unit) {
      layer = std::max(layer, model_.units[unit].activations.saved.per_token * tokens + 2 * gathered_[unit]);
    }
    const double own = model_.repacked_bytes + gathered_[0] + layer +
                       kFp32Bytes * sequences * model_.generation.vocabulary_size;
    in(Tier::Device, result_.sampler) = policy_.on_gpu ? std::max(0.0, own + cache - training_bytes)
                                                       : std::max(0.0, own - training_bytes) + cache;
  }

  // As objectives::GrpoSampler does, this offers the scheduler half of the memory that is free at the start.
  inference::Limits sampler_limits(const Capacity& capacity) const {
    const Bytes state = result_.total(/*margin=*/0);
    const double free_bytes =
        policy_.on_gpu ? capacity.device - state.device : capacity.host / job_.ranks_per_host - state.host;
    return inference::choose_limits(
        model_.generation, {}, {job_.threads, whole_bytes(std::max(0.0, free_bytes / 2)), policy_.on_gpu});
  }

  // The blocks of the running sequences at their greatest length. The CPU's cache takes memory only where it
  // is written, and a prompt's samples share its blocks unless the model has recurrent layers.
  double cache_bytes(const Sampling& sampling, double sequences, const inference::Limits& limits) const {
    const layout::CacheSize& each = model_.generation.cache_bytes;
    const double prompt = sampling.prompts.longest / layout::kBlockTokens;
    const double reply = ceil_div(sampling.max_new_tokens, layout::kBlockTokens) + 1;
    const bool shares = !policy_.on_gpu && each.states == 0;
    const double wanted =
        (shares ? std::ceil(sequences / sampling.generations) : sequences) * prompt + sequences * reply;
    const double blocks = std::min(wanted, std::max<double>(limits.cache.blocks, prompt + reply));
    const double in_windows =
        limits.window ? sequences * inference::blocks_in_window(*limits.window) + limits.spare.sliding_blocks
                      : 0;
    return blocks * each.blocks + std::min(blocks, in_windows) * each.sliding_blocks +
           (sequences + limits.spare.states) * each.states;
  }

  double program_bytes() const {
    if (policy_.on_gpu) return kProgramBytes + kGpuRuntimeBytes;
    // Every rank maps the shared-memory region, but the host stores it only once.
    const int ranks = job_.ranks_per_host;
    const double shared = ranks > 1 ? comm::Region::bytes_for(ranks) / static_cast<double>(ranks) : 0;
    return kProgramBytes + kThreadBytes * job_.threads + shared;
  }

  const Inventory& model_;
  const Job& job_;
  zero::Policy policy_;
  optim::Optimizer optimizer_;
  std::vector<double> gathered_, unreduced_;  // By unit: the unsharded bytes that exist only while it runs.
  double tokens_, pairs_;
  Footprint result_;
};

}  // namespace

Bytes Footprint::total(double margin) const {
  const auto sum = [&](double Bytes::* tier) {
    return weights.*tier + gradients.*tier + optimizer.*tier +
           margin * (activations.*tier + buffers.*tier + program.*tier + sampler.*tier);
  };
  return {sum(&Bytes::host), sum(&Bytes::device), sum(&Bytes::disk)};
}

std::array<std::pair<std::string_view, Bytes>, 7> Footprint::by_name() const {
  return {{{"weights", weights},
           {"gradients", gradients},
           {"optimizer", optimizer},
           {"activations", activations},
           {"buffers", buffers},
           {"sampler", sampler},
           {"program", program}}};
}

int64_t whole_bytes(double bytes) { return static_cast<int64_t>(std::min(bytes, 0x1p62)); }

void set_sampling(const Inventory& model, const Sampling& sampling, Job& job) {
  const double copies = model.shares_prompts ? 1 : sampling.generations;
  const double samples = sampling.generations * sampling.max_new_tokens;
  const Rows& prompts = sampling.prompts;
  job.rows = {copies * prompts.longest + samples, copies * prompts.typical + samples / 2, prompts.count};
  job.sampling = sampling;
}

zero::Policy policy_of(const Inventory& model, const Job& job) {
  return zero::Policy::from(job.settings, parallel::mesh_for(job.settings, job.ranks), model.on_gpu);
}

int64_t fast_micro_batch_tokens(const Inventory& model) { return model.on_gpu ? 16384 : 2048; }

double tokens_of(const Inventory& model, const Job& job) {
  const config::TrainSettings& settings = job.settings;
  const Rows& rows = job.rows;
  const double data_ranks = job.ranks / static_cast<double>(settings.tensor_parallel);
  const auto with_others = [&](double most_rows) {
    return rows.longest + (std::min(most_rows, std::ceil(rows.count / data_ranks)) - 1) * rows.typical;
  };
  if (!settings.batch_tokens) return with_others(settings.micro_batch);
  // With room for this much, the planner always fits a step into one pass.
  const double share = rows.longest + std::ceil((*settings.batch_tokens - rows.longest) / data_ranks);
  const double limit = settings.micro_batch_tokens.value_or(fast_micro_batch_tokens(model));
  return std::max(rows.longest, std::min({share, limit, with_others(*settings.batch_tokens)}));
}

Footprint predict(const Inventory& model, const Job& job, const Capacity& capacity) {
  return FootprintCalculator(model, job).predict(capacity);
}

}  // namespace shoal::memory
