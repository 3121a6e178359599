#include "shoal/models/expert_lora.h"

#include "shoal/backend/ops/matmul.h"
#include "shoal/core/layout/shares.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/nn/moe.h"
#include "shoal/nn/packing.h"

namespace shoal::models {

ExpertLora::ExpertLora(const hub::WeightFiles& files, const nn::Lora& lora, const nn::ModelConfig& config)
    : files_(files), lora_(lora) {
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    if (config.layers[layer].find<nn::MoeSpec>() == nullptr) continue;
    add_router(config, layer);
    add_experts(config, layer);
  }
}

void ExpertLora::add_router(const nn::ModelConfig& config, int64_t layer) {
  const nn::MoeSpec& moe = *config.layers[layer].find<nn::MoeSpec>();
  const std::string block = config.names.layer(layer) + ".";
  const std::string own = block + moe.names.router;
  // The last two are the names under transformers 5.
  for (const std::string& module : {own, block + "mlp.gate", block + "block_sparse_moe.router"}) {
    const std::string target =
        lora_.saved->targets(module, /*is_embedding_or_head=*/false) ? module : module + ".weight";
    if (const auto source = find(module, target, {1, moe.experts.count, config.hidden_size}, layer)) {
      sources_.emplace(own + ".weight", *source);
      return;
    }
  }
}

void ExpertLora::add_experts(const nn::ModelConfig& config, int64_t layer) {
  const nn::MoeSpec& moe = *config.layers[layer].find<nn::MoeSpec>();
  const nn::ExpertNames& names = moe.names;
  const std::string block = config.names.layer(layer) + ".";
  const int64_t count = moe.experts.count, size = moe.experts.intermediate_size, hidden = config.hidden_size;

  // PEFT wraps the experts' module once for each stack, so only the shapes tell which stack a factor is for.
  const auto find_stack = [&](const char* stack, Shape shape) -> std::optional<Source> {
    for (const std::string& module : {block + "mlp.experts", block + "block_sparse_moe.experts"}) {
      for (const std::string& wrapper : {module, module + nn::kBaseLayer}) {
        if (auto source = find(wrapper, concat(module, ".", stack), shape, layer)) return source;
      }
    }
    return std::nullopt;
  };
  const std::optional<Source> gate_up = find_stack("gate_up_proj", {count, 2 * size, hidden});
  const std::optional<Source> down = find_stack("down_proj", {count, hidden, size});
  if (names.stacked) {
    if (gate_up) sources_.emplace(block + names.module + names.each.up[0], *gate_up);
    if (down) sources_.emplace(block + names.module + names.each.down, *down);
    return;
  }
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto add = [&](const std::string& name, Shape shape, std::optional<Source> source, int64_t first) {
      const std::string module = concat(block, names.module, expert, ".", name);
      if (source) {
        source->first_expert = expert;
        source->first_output = first;
      } else {
        source = find(module, module, shape, layer);
      }
      if (source) sources_.emplace(module + ".weight", *source);
    };
    add(names.each.up[0], {1, size, hidden}, gate_up, 0);
    add(names.each.up[1], {1, size, hidden}, gate_up, size);
    add(names.each.down, {1, hidden, size}, down, 0);
  }
}

std::optional<ExpertLora::Source> ExpertLora::find(const std::string& module, const std::string& target,
                                                   Shape shape, int64_t layer) {
  const hub::StoredTensor* down = files_.find(concat(nn::kAdapterPrefix, module, nn::kLoraDown));
  const hub::StoredTensor* up = files_.find(concat(nn::kAdapterPrefix, module, nn::kLoraUp));
  if (down == nullptr || up == nullptr) return std::nullopt;
  const int64_t width = shape.experts * lora_.rank_of(target);
  if (down->shape != std::vector{width, shape.inputs} || up->shape != std::vector{shape.outputs, width}) {
    return std::nullopt;
  }
  used_.insert({down->name, up->name});
  return Source{module, layer, lora_.scale_of(target), shape.experts};
}

const at::Tensor& ExpertLora::factor(const Source& source, const char* suffix) const {
  if (std::exchange(cached_layer_, source.layer) != source.layer) cached_.clear();
  const hub::StoredTensor& stored = *files_.find(concat(nn::kAdapterPrefix, source.module, suffix));
  at::Tensor& values = cached_[stored.name];
  if (!values.defined()) {
    values = checkpoint::read_range(files_, stored.name, {0, stored.elements()}).view(stored.shape);
  }
  return values;
}

at::Tensor ExpertLora::update_rows(const layout::TensorSpec& spec, layout::Range rows) const {
  const Source& source = sources_.at(spec.name);
  const std::vector<int64_t> shape = spec.whole_shape();
  const int64_t height = shape[shape.size() - 2], width = shape.back();
  const at::Tensor downs = factor(source, nn::kLoraDown).unflatten(0, {source.experts, -1});
  const at::Tensor ups = factor(source, nn::kLoraUp).unflatten(1, {-1, source.experts});

  // Compute the rows of the full tensor that contain this shard's rows, one expert at a time.
  const std::vector<layout::Range> runs = layout::whole_runs(spec, nn::elements_of_rows(spec, rows));
  const int64_t begin = std::ranges::min(runs, {}, &layout::Range::begin).begin / width;
  const int64_t end = (std::ranges::max(runs, {}, &layout::Range::end).end + width - 1) / width;
  const at::Tensor whole = at::zeros({end - begin, width}, at::kFloat);
  for (int64_t row = begin; row < end;) {
    const int64_t expert = source.first_expert + row / height;
    const int64_t count = std::min(end - row, height - row % height);
    const at::Tensor up = ups.select(2, expert).narrow(0, source.first_output + row % height, count);
    ops::matmul_into(whole.narrow(0, row - begin, count), up.to(at::kFloat).contiguous() * source.scale,
                     downs[expert].to(at::kFloat), {.accumulate = true});
    row += count;
  }
  std::vector<at::Tensor> slices;
  slices.reserve(runs.size());
  for (const layout::Range run : runs) {
    slices.push_back(whole.view(-1).narrow(0, run.begin - begin * width, run.size()));
  }
  return at::cat(slices).view({rows.size(), spec.shape.back()});
}

}  // namespace shoal::models
