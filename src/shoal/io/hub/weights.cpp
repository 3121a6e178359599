#include "shoal/io/hub/weights.h"

#include <algorithm>
#include <array>
#include <iomanip>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/core/log.h"
#include "shoal/io/hub/quantized/dequantize.h"
#include "shoal/io/hub/torch/tensors.h"

namespace shoal::hub {
namespace {

std::vector<std::string> files_in(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  require(!error, "cannot read the folder ", folder, ": ", error.message());
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : entries) names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

std::string shard_name(const std::string& stem, size_t number, size_t count) {
  if (count == 1) return stem + ".safetensors";
  return concat(stem, "-", std::setfill('0'), std::setw(5), number, "-of-", std::setw(5), count,
                ".safetensors");
}

}  // namespace

std::array<std::string, 4> weight_file_names(const std::string& stem) {
  const std::string pickled = (stem == "model" ? "pytorch_model" : stem) + ".bin";
  return {shard_name(stem, 1, 1), weight_index_name(stem), pickled, pickled + ".index.json"};
}

WeightFiles::WeightFiles(const fs::path& folder, const std::string& stem) : folder_(folder) {
  const std::vector<std::string> files = files_in(folder);
  const std::array<std::string, 4> names = weight_file_names(stem);
  const auto name = std::ranges::find_first_of(names, files);
  if (name == names.end()) reject_missing_weights(concat(folder), stem, files);
  if (is_weight_index(*name)) {
    add_shards(folder / *name);
  } else {
    sources_ = open_file(folder / *name);
  }
  const fs::path config = folder / "config.json";
  if (stem != "model" || !fs::exists(config)) return;
  if (const auto format = dequantize(sources_, read_json_file(config), concat(config))) {
    log_info("The weights are quantized with ", *format, ", and are dequantized as they are read");
  }
}

TensorSources WeightFiles::open_file(const fs::path& file) {
  if (file.extension() == ".bin") return open_state_dict(file);
  const auto reader = std::make_shared<const SafetensorsReader>(file);
  if (sources_.empty()) metadata_ = reader->metadata();
  TensorSources sources;
  for (const StoredTensor& tensor : reader->tensors()) {
    sources[tensor.name] = {tensor, file, std::bind_front(&SafetensorsReader::read, reader, tensor.name)};
  }
  return sources;
}

// As in transformers, a shard's tensors count even if the index leaves them out.
void WeightFiles::add_shards(const fs::path& index) {
  for (const auto& [shard, tensors] : read_weight_map(index)) {
    require(fs::is_regular_file(folder_ / shard), index, " names the shard ", shard,
            ", which is missing; download or copy the whole model");
    TensorSources present = open_file(folder_ / shard);
    for (const std::string& tensor : tensors) {
      require(present.contains(tensor), index, " puts ", tensor, " in ", shard,
              ", which does not hold it; download or save the model again");
      sources_.erase(tensor);
    }
    sources_.merge(present);
  }
}

std::vector<std::string> WeightFiles::names() const {
  std::vector<std::string> names;
  names.reserve(sources_.size());
  for (const auto& [name, source] : sources_) names.push_back(name);
  return names;
}

const StoredTensor* WeightFiles::find(const std::string& name) const {
  const auto source = sources_.find(name);
  if (source == sources_.end()) return nullptr;
  source->second.tensor.require_floats(source->second.file);
  return &source->second.tensor;
}

const TensorSource& WeightFiles::source_of(const std::string& name) const {
  const auto found = sources_.find(name);
  require(found != sources_.end(), folder_, " has no tensor named ", name);
  const TensorSource& source = found->second;
  if (source.tensor.element_bytes() == 0) source.tensor.require_floats(source.file);
  return source;
}

void WeightFiles::read(const std::string& name, int64_t first_element, std::span<std::byte> into) const {
  const TensorSource& source = source_of(name);
  source.tensor.check_range(first_element, into.size());
  source.read(first_element, into);
}

StoredTensor WeightFiles::unquantized(const std::string& name) const {
  const TensorSource& source = source_of(name);
  StoredTensor tensor = source.tensor;
  tensor.dtype = source.original_dtype.value_or(tensor.dtype);
  return tensor;
}

bool has_weights(const fs::path& folder) {
  return std::ranges::any_of(files_in(folder), [](const std::string& name) {
    return holds_weights(name) || std::ranges::count(weight_file_names(), name) > 0;
  });
}

std::vector<PlannedFile> plan_weight_files(std::span<const StoredTensor> tensors, int64_t max_bytes,
                                           const std::string& stem) {
  std::vector<PlannedFile> files(1);
  int64_t filled = 0;
  for (const StoredTensor& tensor : tensors) {
    if (!files.back().tensors.empty() && filled + tensor.bytes() > max_bytes) {
      files.emplace_back();
      filled = 0;
    }
    files.back().tensors.push_back(tensor);
    filled += tensor.bytes();
  }
  for (size_t i = 0; i < files.size(); ++i) files[i].name = shard_name(stem, i + 1, files.size());
  return files;
}

std::string weight_index_name(const std::string& stem) { return stem + ".safetensors.index.json"; }

std::string weight_index_text(std::span<const PlannedFile> files) {
  LargeJson index = {{"weight_map", LargeJson::object()}};
  int64_t total = 0;
  for (const PlannedFile& file : files) {
    for (const StoredTensor& tensor : file.tensors) {
      index["weight_map"][tensor.name] = file.name;
      total += tensor.bytes();
    }
  }
  index["metadata"]["total_size"] = total;
  return index.dump(2) + '\n';
}

bool stays_inside(std::string_view relative_path) {
  const fs::path path(relative_path);
  return path.is_relative() && path.has_filename() && relative_path.find('\0') == std::string_view::npos &&
         std::none_of(path.begin(), path.end(),
                      [](const fs::path& part) { return part == ".." || part == "."; });
}

std::map<std::string, std::vector<std::string>> read_weight_map(const fs::path& index) {
  const auto contents = read_json_file<LargeJson>(index);
  const auto weight_map = contents.find("weight_map");
  require(weight_map != contents.end() && weight_map->is_object() && !weight_map->empty(), index,
          " needs a \"weight_map\" object that gives each tensor's file");
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, shard] : weight_map->items()) {
    if (!shard.is_string() || !stays_inside(shard.get<std::string>())) {
      reject(index, " puts ", tensor, " in ", shard.dump(),
             ", which is not the name of a file in its folder");
    }
    shards[shard.get<std::string>()].push_back(tensor);
  }
  return shards;
}

bool holds_weights(const fs::path& file) {
  constexpr std::array kExtensions = {".safetensors", ".pt", ".pth",     ".ckpt",
                                      ".gguf",        ".h5", ".msgpack", ".onnx"};
  const std::string extension = file.extension();
  // transformers leaves training_args.bin beside a model.
  if (extension == ".bin") return file.filename() != "training_args.bin";
  return std::find(kExtensions.begin(), kExtensions.end(), extension) != kExtensions.end();
}

void reject_missing_weights(const std::string& source, const std::string& stem,
                            const std::vector<std::string>& files) {
  const std::string problem = concat(source, " has no ", stem, ".safetensors and no index of its shards");
  const auto other = std::find_if(files.begin(), files.end(), holds_weights);
  require(other != files.end(), problem, "; name a model that has weights");
  require(stem == "adapter_model" || !other->starts_with("adapter_model."), problem, ", but has the adapter ",
          *other, "; name the model that it adapts");
  require(!other->ends_with(".safetensors") && !other->starts_with("pytorch_model"), problem, ", but has ",
          *other, "; add the index that lists it, or rename it if it is the whole model");
  require(!other->ends_with(".gguf"), problem, ", but has ", *other, ", in ", kGgufRemedy);
  reject(problem, ", but has ", *other,
         ", which cannot be read; load the model in transformers and call save_pretrained");
}

}  // namespace shoal::hub
