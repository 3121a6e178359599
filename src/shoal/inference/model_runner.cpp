#include "shoal/inference/model_runner.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>

#include <array>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/backend/ops/device_chunks.h"
#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/models/pretrained_model.h"

namespace shoal::inference {
namespace {

// What rank 0 broadcasts to the workers: a Command, followed by its arguments.
using Message = std::vector<int64_t>;
enum Command : int64_t { Stop, Load, Forward, Wait };

void append(Message& message, const auto& values) {
  message.push_back(std::ssize(values));
  message.insert(message.end(), values.begin(), values.end());
}

auto lists_of(auto& input) {
  return std::array{&input.ids,      &input.lengths,      &input.wanted,
                    &input.adapters, &input.block_copies, &input.sliding_block_copies};
}

Message encode(const ModelInput& input) {
  Message message = {Forward};
  for (const auto* values : lists_of(input)) append(message, *values);
  for (const layout::PagedChunk& chunk : input.chunks) {
    message.insert(message.end(),
                   {chunk.cached, chunk.count, chunk.read_state, chunk.write_state, chunk.replayed});
    append(message, chunk.blocks);
  }
  for (const std::vector<int32_t>& table : input.sliding_blocks) append(message, table);
  return message;
}

ModelInput decode(const Message& message) {
  auto next = message.begin() + 1;
  const auto take = [&](auto& values) {
    const int64_t count = *next++;
    values.assign(next, next + count);
    next += count;
  };
  ModelInput input;
  for (auto* values : lists_of(input)) take(*values);
  while (input.chunks.size() < input.lengths.size()) {
    input.chunks.push_back(
        {next[0], next[1], {}, static_cast<int32_t>(next[2]), static_cast<int32_t>(next[3]), next[4]});
    next += 5;
    take(input.chunks.back().blocks);
  }
  while (next != message.end()) take(input.sliding_blocks.emplace_back());
  return input;
}

// Returns rank 0's message on every rank.
Message broadcast_message(comm::Communicator& world, Message message) {
  if (world.size() == 1) return message;
  constexpr const char* kWhat = "the next pass";
  world.await(0, kWhat);
  comm::broadcast_numbers(world, message, 0, kWhat);
  return message;
}

std::vector<layout::PagedChunk> chunks_in_sliding_pool(const ModelInput& input) {
  std::vector<layout::PagedChunk> chunks;
  chunks.reserve(input.sliding_blocks.size());
  for (size_t i = 0; i < input.sliding_blocks.size(); ++i) {
    chunks.push_back({input.chunks[i].cached, input.chunks[i].count, input.sliding_blocks[i]});
  }
  return chunks;
}

DType choose_cache_dtype(const models::Model& model, const nn::PackedFormat& format) {
  return model.decoder().cache_dtype(format, model.has_adapters());
}

ModelInfo::AdapterFiles files_of(const models::Model& model) {
  const std::optional<fs::path>& adapter = model.adapter_folder();
  const fs::path& text_folder = model.folder_of("tokenizer.json");
  return {.settings_folder = model.folder_of("generation_config.json"),
          .text_folder = text_folder,
          .chat_template = adapter ? models::adapters_chat_template(*adapter, text_folder) : std::nullopt};
}

ModelInfo gather_info(const models::Model& model, const nn::PackedFormat& format) {
  const nn::ModelConfig& config = model.config();
  const int64_t bytes = model.packed_bytes(format);
  const nn::Description description = model.decoder().describe();
  int64_t elements = 0, multiplies = -description.inactive_weights;
  for (const layout::TensorSpec& spec : model.parameters().specs()) {
    if (nn::is_lora_tensor(spec.name)) continue;
    elements += spec.elements();
    if (spec.role == layout::Role::Matrix) multiplies += spec.elements();
  }
  const nn::CacheSpec& cache = description.cache;
  const DType cache_dtype = choose_cache_dtype(model, format);
  std::array<int64_t, 6> largest = {bytes,
                                    elements,
                                    multiplies,
                                    layout::kBlockTokens * cache.bytes_per_token(cache_dtype),
                                    layout::kBlockTokens * cache.sliding_bytes_per_token(cache_dtype),
                                    cache.state_bytes()};
  comm::all_reduce_numbers<int64_t>(model.parameters().group().ranks(), largest, comm::Reduction::Max,
                                    "the model's size");
  const ModelInfo::AdapterFiles own = files_of(model);
  ModelInfo info{.settings_folder = own.settings_folder,
                 .text_folder = own.text_folder,
                 .chat_template = own.chat_template,
                 .dtype = format.dtype,
                 .vocabulary_size = config.vocabulary_size,
                 .max_positions = config.max_positions,
                 .has_position_limit = config.learned_positions.has_value(),
                 .weight_bytes = largest[0],
                 .weight_count = largest[1],
                 .multiplies_per_token = largest[2],
                 .cache_bytes = {largest[3], largest[4], largest[5]},
                 .window = cache.window()};
  for (const auto& adapted : model.other_adapters()) info.adapters.push_back(files_of(*adapted));
  for (const nn::Rope* rope : description.ropes) {
    const auto length = rope->scaling().changes_after;
    if (length) info.rope_changes_after = std::min(*length, info.rope_changes_after.value_or(*length));
    info.rope_change_restarts |= rope->scaling().restarts;
  }
  return info;
}

}  // namespace

class ModelRunner::State {
 public:
  State(const models::Model& running, const nn::PackedFormat& packed)
      : model(running),
        format(packed),
        cache_dtype(choose_cache_dtype(model, format)),
        world(model.parameters().group().ranks()),
        info(gather_info(model, format)) {}

  void load(const layout::CacheSize& size) {
    accelerator::require_support(format.dtype);
    if (owned) owned->model.pack(format);
    cache.emplace(model.decoder().describe().cache, cache_dtype, size);
    world.barrier("loading the weights");
  }

  void copy_blocks(std::span<const int64_t> pairs, bool in_sliding_pool) {
    for (size_t i = 0; i < pairs.size(); i += 2) cache->copy_block(pairs[i], pairs[i + 1], in_sliding_pool);
  }

  at::Tensor logits(const ModelInput& input) {
    ensure(cache.has_value(), "the model runner has not been loaded");
    ensure(choose_cache_dtype(model, format) == cache_dtype,
           "add a model's first adapter before making its runner");
    ensure(model.packed_format() == format, "the model is no longer packed in this runner's format");
    const at::NoGradGuard no_graph;
    // This also skips autograd's bookkeeping of views, as InferenceMode would. Unlike that mode, it leaves
    // tensors that a layer keeps, such as RoPE's tables, usable in training.
    const at::AutoDispatchBelowADInplaceOrView no_view_tracking;
    copy_blocks(input.block_copies, /*in_sliding_pool=*/false);
    copy_blocks(input.sliding_block_copies, /*in_sliding_pool=*/true);
    const std::optional<ops::DeviceChunks> on_device = ops::DeviceChunks::if_useful(input.chunks);
    const DType base_dtype = model.decoder().cache_dtype(format, /*has_adapters=*/false);
    nn::AttentionMetadata attention_metadata{*cache, input.chunks, input.lengths,
                                             on_device ? &*on_device : nullptr,
                                             base_dtype == cache_dtype ? DType::Fp32 : base_dtype};
    const std::vector<layout::PagedChunk> sliding_chunks = chunks_in_sliding_pool(input);
    std::optional<ops::DeviceChunks> sliding_on_device;
    if (!sliding_chunks.empty()) {
      sliding_on_device = ops::DeviceChunks::if_useful(sliding_chunks);
      attention_metadata.sliding_chunks = sliding_chunks;
      attention_metadata.sliding_on_device = sliding_on_device ? &*sliding_on_device : nullptr;
    }
    nn::Batch batch{.ids = accelerator::upload(input.ids),
                    .offsets = {0},
                    .wanted = accelerator::upload(input.wanted),
                    .attention_metadata = &attention_metadata};
    for (const layout::PagedChunk& chunk : input.chunks) {
      batch.offsets.push_back(batch.offsets.back() + chunk.count);
    }
    std::vector<nn::AdapterId> adapters = input.adapters;
    adapters.resize(input.chunks.size(), nn::kOwnAdapter);
    if (!model.parameters().lora()) std::ranges::replace(adapters, nn::kOwnAdapter, nn::kNoAdapter);
    batch.adapters = {adapters, batch.offsets, input.wanted};
    at::Tensor logits;
    const auto forward = [&] { logits = model.decoder().logits(batch); };
    // Only Shoal's kernels can run inside the parallel region. ATen's loops need the thread pool themselves.
    accelerator::has_cpu_kernels(batch.ids) ? run_in_parallel_region(forward) : forward();
    return logits;
  }

  std::unique_ptr<models::PretrainedModel> owned;  // Null if the model belongs to someone else.
  const models::Model& model;
  nn::PackedFormat format;
  DType cache_dtype;
  comm::Communicator& world;
  ModelInfo info;
  std::optional<nn::Cache> cache;
  bool has_stopped_workers = false;
  // False after an error in the middle of a command, when the workers cannot be told to stop.
  bool in_sync = true;
};

ModelRunner::ModelRunner(const ModelRunnerOptions& options,
                         const std::shared_ptr<comm::Communicator>& world) {
  auto owned = std::make_unique<models::PretrainedModel>(
      models::PretrainedModel::Source{options.name, options.base, options.dtype, options.quantization,
                                      options.adapters},
      world);
  if (owned->quantization && !options.quantization) {
    log_info("The base is held in ", name_of(*owned->quantization),
             ", as it was when the adapter was trained; --quantize changes that");
  }
  state_ = std::make_unique<State>(owned->model, nn::PackedFormat{owned->dtype, owned->quantization});
  state_->owned = std::move(owned);
}

ModelRunner::ModelRunner(const models::Model& model) {
  ensure(model.packed_format().has_value(), "pack the model before making a runner for it");
  state_ = std::make_unique<State>(model, *model.packed_format());
}

ModelRunner::~ModelRunner() {
  if (state_->world.rank() != 0 || state_->has_stopped_workers) return;
  try {
    stop_workers();
  } catch (const std::exception& error) {
    log_warning("could not stop the other ranks: ", error.what());
  }
}

const models::Model& ModelRunner::model() const { return state_->model; }

const ModelInfo& ModelRunner::info() const { return state_->info; }

std::string ModelRunner::describe_plan() const { return state_->model.plan().describe(); }

void ModelRunner::check_adapter(nn::AdapterId adapter) const { state_->model.check_adapter(adapter); }

int64_t ModelRunner::weight_version() const { return state_->model.weight_version(); }

void ModelRunner::load(const layout::CacheSize& cache) {
  state_->in_sync = false;
  broadcast_message(state_->world, {Load, cache.blocks, cache.sliding_blocks, cache.states});
  state_->load(cache);
  state_->in_sync = true;
}

at::Tensor ModelRunner::logits(const ModelInput& input) {
  state_->in_sync = false;
  broadcast_message(state_->world, encode(input));
  at::Tensor logits = state_->logits(input).cpu();
  state_->in_sync = true;
  return logits;
}

void ModelRunner::check_ranks() {
  state_->in_sync = false;
  broadcast_message(state_->world, {Wait});
  state_->in_sync = true;
}

bool ModelRunner::stop_workers() {
  state_->has_stopped_workers = true;
  if (state_->in_sync) broadcast_message(state_->world, {Stop});
  return state_->in_sync;
}

void ModelRunner::run_worker() {
  for (Message message; (message = broadcast_message(state_->world, {})).front() != Stop;) {
    if (message.front() == Forward) {
      state_->logits(decode(message));
    } else if (message.front() == Load) {
      state_->load({message[1], message[2], message[3]});
    }
  }
}

}  // namespace shoal::inference
