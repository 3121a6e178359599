#include "shoal/model/save.h"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "shoal/hub/resolve.h"

namespace shoal::model {
namespace {

bool is_model_file(const fs::path& path) {
  const std::string name = path.filename();
  const bool weights =
      name.starts_with("model.") || name.starts_with("model-") || name.starts_with(kAdapterStem);
  return name == "config.json" || name == kAdapterConfig ||
         (weights && (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")));
}

// Relative to the folder. Chat templates may lie one level down.
std::vector<fs::path> companions_in(const fs::path& folder) {
  std::vector<fs::path> names;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied), end;
       entry != end; ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    fs::path name = entry->path().lexically_relative(folder);
    if (hub::is_companion_file(name) && entry->is_regular_file()) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace

checkpoint::TensorSet weight_tensors(const Model& model, const zero::ShardedModel& sharded,
                                     zero::Field field) {
  const std::optional<AdapterConfig> adapter = model.adapter_config();
  // PEFT reads no sharded adapters.
  checkpoint::TensorSet set{
      .stem = adapter ? kAdapterStem : "model",
      .max_file_bytes = adapter ? std::numeric_limits<int64_t>::max() : kMaxWeightFileBytes};
  for (const zero::Piece& piece : sharded.pieces()) {
    const std::string& name = piece.spec().name;
    if (adapter && !model.parameters().in_adapter(name)) continue;
    const zero::Field own = piece.spec().trainable ? field : zero::kWeight;
    set.tensors.push_back({adapter ? kAdapterPrefix + name : name, &piece, own, piece.dtype(own)});
    // PEFT looks for a tied pair under both names.
    if (adapter && adapter->keeps_tie && name == kEmbeddingName) {
      set.tensors.push_back({concat(kAdapterPrefix, kHeadName), &piece, own, piece.dtype(own)});
    }
  }
  return set;
}

void write_model_config(const Model& model, const fs::path& folder, DType dtype) {
  Json config = read_json_file(model.folder() / "config.json");
  const char* name = dtype == DType::Fp32 ? "float32" : (dtype == DType::Fp16 ? "float16" : "bfloat16");
  if (config.contains("torch_dtype")) config["torch_dtype"] = name;
  config["dtype"] = name;
  config["tie_word_embeddings"] = model.config().tied;
  write_file_atomically(folder / "config.json", config.dump(2) + "\n");
}

void copy_companions(const fs::path& source, const fs::path& folder) {
  for (const fs::path& name : companions_in(source)) {
    fs::create_directories((folder / name).parent_path());
    write_file_atomically(folder / name,
                          read_file(source / name));  // The contents: the hub's cache holds links.
  }
}

void prepare_destination(const fs::path& folder, const std::vector<fs::path>& sources) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create the folder ", folder, ": ", error.message());
  if (::access(folder.c_str(), W_OK) != 0) reject("cannot write to ", folder, ": ", errno_text());
  for (const fs::path& source : sources) {
    require(!fs::equivalent(source, folder), folder,
            " is where the weights come from; write to another folder");
  }
}

bool holds_model_files(const fs::path& folder) {
  return fs::is_directory(folder) && std::any_of(fs::directory_iterator(folder), {}, is_model_file);
}

void remove_model_files(const fs::path& folder) {
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    if (is_model_file(file)) fs::remove(file);
  }
  for (const fs::path& name : companions_in(folder)) fs::remove(folder / name);
}

}  // namespace shoal::model
