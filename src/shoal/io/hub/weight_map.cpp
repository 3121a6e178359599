#include "shoal/io/hub/weight_map.h"

#include <algorithm>
#include <array>

#include "shoal/core/error.h"
#include "shoal/core/json.h"

namespace shoal::hub {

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
  require(!other->ends_with(".safetensors"), problem, ", but has ", *other,
          "; add the index that lists it, or rename it if it is the whole model");
  require(!other->ends_with(".gguf"), problem, ", but has ", *other, ", in ", kGgufRemedy);
  reject(problem, ", but has ", *other,
         "; only safetensors can be read, so load the model in transformers and call save_pretrained");
}

}  // namespace shoal::hub
