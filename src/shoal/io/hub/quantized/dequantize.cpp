#include "shoal/io/hub/quantized/dequantize.h"

#include "shoal/core/strings.h"
#include "shoal/io/hub/quantized/formats.h"

namespace shoal::hub {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";

struct Method {
  std::string name;
  Dequantizer run;
};

// A multimodal model may keep a setting with those of its language model.
QuantizationConfig holder_of(const char* key, const Json& config, const std::string& source) {
  const QuantizationConfig outer{config, source};
  return outer.value(key).is_null() && outer.value("text_config").is_object() ? outer.within("text_config")
                                                                              : outer;
}

std::optional<Method> find_method(const Json& config, const std::string& source) {
  static const std::map<std::string, Dequantizer (*)(const QuantizationConfig&)> readers = {
      {"awq", read_awq},
      {"bitsandbytes", read_bitsandbytes},
      {"compressed-tensors", read_compressed_tensors},
      {"fp8", read_fp8},
      {"gptq", read_gptq},
      {"mxfp4", read_mxfp4}};
  const QuantizationConfig holder = holder_of(kQuantizationKey, config, source);
  if (holder.value(kQuantizationKey).is_null()) return std::nullopt;
  const QuantizationConfig settings = holder.within(kQuantizationKey);
  const bool loads_in_bits = settings.value("load_in_4bit") == true || settings.value("load_in_8bit") == true;
  const Json name = loads_in_bits ? Json("bitsandbytes") : settings.value("quant_method");
  NameList known;
  for (const auto& [method, read] : readers) {
    if (name == method) return Method{method, read(settings)};
    known.push_back(method);
  }
  settings.refuse("quant_method", "the formats that can be read are " + join(known));
}

DType dtype_of_model(const Json& config) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    const Json name = holder_of(key, config, "").value(key);
    if (name == "float32") return DType::Fp32;
    if (name == "float16") return DType::Fp16;
    if (name == "bfloat16") return DType::Bf16;
  }
  return DType::Bf16;
}

// Activations and the KV cache are not quantized here, so their scales have no use.
bool scales_activations(const std::string& name) {
  constexpr std::array kEndings = {
      "activation_scale", ".qscale_act",        ".input_scale", ".input_zero_point", ".input_global_scale",
      ".output_scale",    ".output_zero_point", ".q_scale",     ".k_scale",          ".v_scale",
      ".kv_scale"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

std::optional<int64_t> as_extent(const Json& value) {
  if (!value.is_number_integer()) return std::nullopt;
  if (value == -1) return kWholeAxis;
  const auto extent = value.get<int64_t>();
  return extent > 0 && extent <= kWholeAxis ? std::optional(extent) : std::nullopt;
}

}  // namespace

Json QuantizationConfig::value(const std::string& key, const Json& fallback) const {
  return json.contains(key) && !json[key].is_null() ? json[key] : fallback;
}

QuantizationConfig QuantizationConfig::within(const std::string& key) const {
  if (!value(key).is_object()) refuse(key, "it must be an object");
  return {json[key], concat(source, ": \"", key, "\"")};
}

Json QuantizationConfig::choice(const std::string& key, const std::vector<Json>& choices) const {
  Json chosen = value(key, choices.front());
  if (chosen.is_string()) chosen = to_lower(chosen.get<std::string>());
  const auto found = std::ranges::find(choices, chosen);
  if (found == choices.end()) refuse(key, concat("only ", join(choices, " or "), " can be read"));
  return *found;
}

int64_t QuantizationConfig::extent(const std::string& key, const Json& fallback) const {
  const std::optional<int64_t> extent = as_extent(value(key, fallback));
  if (!extent) refuse(key, "it must be a positive whole number, or -1");
  return *extent;
}

std::array<int64_t, 2> QuantizationConfig::extents(const std::string& key, const Json& fallback) const {
  const Json pair = value(key, fallback);
  const bool is_pair = pair.is_array() && pair.size() == 2;
  const auto rows = is_pair ? as_extent(pair[0]) : std::nullopt;
  const auto columns = is_pair ? as_extent(pair[1]) : std::nullopt;
  if (!rows || !columns) refuse(key, "it must be two positive whole numbers");
  return {*rows, *columns};
}

void QuantizationConfig::refuse(const std::string& key, std::string_view why) const {
  reject(source, ": \"", key, "\" is ", excerpt(value(key)), ", but ", why,
         "; name the original model, to which generating can apply --quantize int8 or int4");
}

NameList QuantizedFiles::stems(std::string_view ending) const {
  NameList found;
  for (const auto& [name, source] : stored_) {
    if (name.ends_with(ending)) found.push_back(name.substr(0, name.size() - ending.size()));
  }
  return found;
}

TensorSource QuantizedFiles::take(const std::string& name, const NameList& dtypes,
                                  std::optional<size_t> axes) {
  if (!has(name)) reject_quantized({{name}, stored_.begin()->second.file.parent_path()}, "is missing");
  const TensorSource& source = stored_.at(name);
  const StoredTensor& tensor = source.tensor;
  if (!dtypes.empty() && std::ranges::count(dtypes, tensor.dtype_name()) == 0) {
    reject_quantized(source, concat("is in ", tensor.dtype_name(), ", and not in ", join(dtypes, " or ")));
  }
  if (tensor.bytes() == 0 || tensor.shape.size() != axes.value_or(tensor.shape.size())) {
    reject_quantized(source, concat("cannot have shape [", join(tensor.shape), "] in ", tensor.dtype_name()));
  }
  taken_.insert(name);
  return source;
}

std::optional<TensorSource> QuantizedFiles::take_if_present(const std::string& name, const NameList& dtypes) {
  return has(name) ? std::optional(take(name, dtypes)) : std::nullopt;
}

void QuantizedFiles::add(TensorSource matrix) {
  const std::string name = matrix.tensor.name;
  if (matrices_.contains(name) || (has(name) && !taken_.contains(name))) {
    reject_quantized(matrix, "is stored in two forms");
  }
  matrices_[name] = std::move(matrix);
}

TensorSources QuantizedFiles::finish(DType dtype) {
  for (auto& [name, matrix] : matrices_) matrix.original_dtype = dtype;
  for (const auto& [name, source] : stored_) {
    if (!taken_.contains(name) && !scales_activations(name)) matrices_[name] = source;
  }
  return std::move(matrices_);
}

void check_quantization(const Json& config, const std::string& source) { find_method(config, source); }

std::optional<std::string> dequantize(TensorSources& tensors, const Json& config, const std::string& source) {
  const std::optional<Method> method = find_method(config, source);
  if (!method) return std::nullopt;
  QuantizedFiles files(tensors);
  method->run(files);
  tensors = files.finish(dtype_of_model(config));
  return method->name;
}

}  // namespace shoal::hub
