#include "shoal/models/adapter_reader.h"

namespace shoal::models {

// A bias shares the factors of its module's weight.
const nn::LoraFactors* AdapterReader::factors_of(const layout::TensorSpec& spec) const {
  if (table_.adapter() == nullptr) return nullptr;
  if (!spec.name.ends_with(".bias")) return table_.adapter()->factors_of(spec.name);
  const nn::LoraFactors* factors = table_.adapter()->factors_of(nn::module_of(spec.name) + ".weight");
  return factors != nullptr && factors->bias != nullptr ? factors : nullptr;
}

const nn::TokenRows* AdapterReader::token_rows_of(const layout::TensorSpec& spec) const {
  return table_.adapter() == nullptr ? nullptr : table_.adapter()->token_rows_of(spec.name);
}

bool AdapterReader::changes(const layout::TensorSpec& spec) const {
  return factors_of(spec) != nullptr || token_rows_of(spec) != nullptr;
}

// Reads one of the adapter's tensors in fp32. It is whole if the tensor `base` that it belongs to is.
at::Tensor AdapterReader::read_all(const ops::Parameter& parameter, const layout::TensorSpec& base) {
  constexpr size_t kMostKept = 4;  // The two pairs of a layer's experts.
  const layout::TensorSpec spec = base.split.cuts() ? parameter.spec() : parameter.spec().unsplit();
  if (tensors_.contains(spec.name)) return tensors_.at(spec.name);
  if (tensors_.size() == kMostKept) tensors_.clear();
  return tensors_[spec.name] =
             read_rows_(spec, {0, nn::stored_rows(spec)}).reshape(spec.shape).to(at::kCPU, at::kFloat);
}

ops::LoraUpdate AdapterReader::read_factors(const layout::TensorSpec& weight, int64_t index) {
  const nn::LoraFactors& factors = *factors_of(weight);
  const int64_t expert = factors.first_expert + index;
  const at::Tensor down = factors.stacked_down(read_all(*factors.down, weight))[expert];
  const at::Tensor up = factors.stacked_up(read_all(*factors.up, weight), nn::output_width(weight))[expert];
  return {.down = down.contiguous(), .up = up.contiguous() * factors.scale};
}

at::Tensor AdapterReader::norms(const layout::TensorSpec& weight, const ops::LoraUpdate& update) const {
  return nn::StoredUpdate(weight, *factors_of(weight), update.down, update.up)
      .norms(weight, std::bind_front(read_rows_, weight), table_.group());
}

std::optional<ops::LoraUpdate> AdapterReader::update(const layout::TensorSpec& weight, int64_t index) {
  const nn::LoraFactors* factors = factors_of(weight);
  if (factors == nullptr) return std::nullopt;
  if (updated_matrix_ == std::pair(weight.name, index)) return update_;
  update_ = read_factors(weight, index);
  if (factors->magnitude != nullptr) {
    update_.gains = read_all(*factors->magnitude, weight) / norms(weight, update_);
  }
  if (factors->bias != nullptr && factors->adds_bias()) {
    update_.bias = read_all(*factors->bias, weight) * factors->scale;
  }
  updated_matrix_ = {weight.name, index};
  return update_;
}

// `values` are stored rows of one matrix, from `first_row` of its stack on.
void AdapterReader::merge_matrix(const layout::TensorSpec& weight, const at::Tensor& values,
                                 int64_t first_row) {
  const int64_t height = weight.shape.end()[-2], first = first_row % height;
  const ops::LoraUpdate own = update(weight, first_row / height).value();
  const nn::StoredUpdate stored(weight, *factors_of(weight), own.down, own.up);
  stored.add_to(values, first);
  if (!own.gains.defined()) return;
  values.mul_(stored.scales_columns ? own.gains : own.gains.narrow(0, first, values.size(0)).unsqueeze(1));
}

at::Tensor AdapterReader::merged_rows(const layout::TensorSpec& spec, layout::Range rows) {
  at::Tensor values = read_rows_(spec, rows);
  if (!changes(spec)) return values;
  values = values.to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  if (const nn::TokenRows* tokens = token_rows_of(spec)) {
    const at::Tensor replacements = read_all(*tokens->rows, spec);
    const int64_t first_id = rows.begin + (spec.split.cuts() ? spec.split.own().front().begin : 0);
    for (int64_t i = 0; i < std::ssize(tokens->ids); ++i) {
      const int64_t row = tokens->ids[i] - first_id;
      if (row >= 0 && row < rows.size()) values[row].copy_(replacements[i]);
    }
  }
  const nn::LoraFactors* factors = factors_of(spec);
  if (factors == nullptr) return values;
  if (spec.shape.size() == 1) return values.add_(read_all(*factors->bias, spec), factors->scale);
  const int64_t height = spec.shape.end()[-2];
  for (int64_t row = rows.begin; row < rows.end;) {
    const int64_t count = std::min(rows.end - row, height - row % height);
    merge_matrix(spec, values.narrow(0, row - rows.begin, count), row);
    row += count;
  }
  return values;
}

// Both start so that the adapter changes nothing.
at::Tensor AdapterReader::initial_value(const std::string& name) {
  const auto weight_before = [&](const char* suffix) {
    return table_.at(name.substr(0, name.rfind(suffix)) + ".weight").spec().unsplit();
  };
  if (name.ends_with(nn::kDoraMagnitude)) {
    const layout::TensorSpec weight = weight_before(nn::kDoraMagnitude);
    return norms(weight, read_factors(weight, 0));
  }
  if (!name.ends_with(nn::kTokenRows)) return {};
  const layout::TensorSpec table = weight_before(nn::kTokenRows);
  ops::Tensors rows;
  for (const int64_t id : token_rows_of(table)->ids) rows.push_back(read_rows_(table, {id, id + 1}));
  return at::cat(rows).flatten();
}

}  // namespace shoal::models
