#pragma once

#include <optional>
#include <set>
#include <string>

#include "shoal/models/adapter_reader.h"
#include "shoal/models/base_identity.h"
#include "shoal/models/folder.h"
#include "shoal/models/metadata.h"
#include "shoal/models/spelling.h"

namespace shoal::models {

// A decoder and the files that its weights come from. It can train and generate in turn: ZeRO binds its
// parameters for training, and packing builds a separate copy for generation. The constructor is collective.
// It downloads what is missing and checks every tensor's name and shape, but reads values only for the base's
// fingerprint or for a packed base.
class Model {
 public:
  explicit Model(const ModelOptions& options);

  const fs::path& folder() const { return folder_; }
  const std::optional<fs::path>& adapter_folder() const { return options_.adapter; }

  // The folder to read a file such as tokenizer.json from: the adapter's if it has the file, else the base's.
  const fs::path& folder_of(const std::string& file) const {
    return options_.adapter && fs::exists(*options_.adapter / file) ? *options_.adapter : folder_;
  }

  const nn::ModelConfig& config() const { return config_; }
  const nn::Decoder& decoder() const { return decoder_; }
  const nn::ParameterTable& parameters() const { return decoder_.parameters(); }

  const tensor_parallel::Plan& plan() const { return parameters().plan(); }

  // The tokenizer and related files, preferring the adapter's. They are held in memory, so that a long run
  // does not depend on its input folders.
  const AuxiliaryFiles& auxiliary_files() const { return auxiliary_files_; }

  // The name of a parameter in a saved model, which keeps the prefixes of the base's files.
  std::string saved_name(const std::string& parameter) const {
    return base_spelling_.of(parameter, config_.names);
  }

  // The base's files, or null for random weights, and those of their tensors that a saved model copies.
  const hub::WeightFiles* base_files() const { return base_ ? &*base_ : nullptr; }
  const std::vector<std::string>& copied_tensors() const { return copied_tensors_; }

  // A saved adapter's files or null, and those of their tensors that adapt the copied_tensors, such as a
  // vision tower. They are not trained. A saved adapter copies them, and an export merges them.
  const hub::WeightFiles* adapter_files() const { return adapter_ ? &*adapter_ : nullptr; }
  const std::vector<std::string>& tower_tensors() const { return tower_tensors_; }

  // The dtype of the hidden matrices in the files, or before they were quantized.
  DType stored_dtype() const;

  // The contents of adapter_config.json for saving. Empty without LoRA.
  std::optional<nn::AdapterConfig> adapter_config() const;

  // Identifies the base model. Empty unless the model is being trained, or its adapter records a base.
  const std::optional<BaseIdentity>& base_identity() const { return base_identity_; }

  // Makes later reads use the tensors in `saved`, a checkpoint of this model or adapter. A checkpoint that
  // started from another base model is an InputError.
  void overlay(const fs::path& saved) { overlay(saved, std::nullopt); }

  // Reads a range of the initial value of this rank's tensor-parallel shard, flat and in its stored dtype.
  at::Tensor read(const layout::TensorSpec& spec, layout::Range range) const;

  // The same for some of its stored_rows, as [rows, width].
  at::Tensor read_rows(const layout::TensorSpec& spec, layout::Range rows) const;

  // The same, ignoring the adapter. Undefined if the adapter has resized the tensor.
  at::Tensor read_base_rows(const layout::TensorSpec& spec, layout::Range rows) const;

  // Returns read_rows, changed to give the values that a frozen base of this kind holds. A quantized kind
  // needs the specs of whole tensors. The model must outlive it.
  nn::RowReader rounding_reader(std::optional<Quantization> kind) const;

  // Reads the adapter's changes from the same files. The model must outlive it.
  AdapterReader adapter_reader() const;

  // Opens one more LoRA adapter over the same base, for generation. It takes effect when the model is next
  // packed. Every adapter of the model must then change only linear layers and experts. Collective.
  nn::AdapterId add_adapter(const fs::path& folder);

  // Adapter i + 1, opened as a model of its own. Such a model reads the adapter's files and holds no weights.
  const std::vector<std::unique_ptr<const Model>>& other_adapters() const { return other_adapters_; }

  // Throws an InputError if one of those, on its own, would pack some weight of the base differently.
  void require_common_base(const nn::PackedFormat& format) const;

  // Throws an InputError unless a request may choose this adapter.
  void check_adapter(nn::AdapterId adapter) const;
  bool has_adapters() const { return parameters().lora() || !other_adapters_.empty(); }

  // Builds the copy of the weights that generation reads, from the model's files. Any earlier copy is
  // dropped first, and the parameters are left as they are. Collective.
  void pack(const nn::PackedFormat& format);

  // The same, from the present values of the parameters. `with_unit` must call `work` while that unit's
  // parameters are gathered. It is called for every unit in order.
  using UnitRunner = std::function<void(size_t unit, const std::function<void()>& work)>;
  void pack_trained(const nn::PackedFormat& format, const UnitRunner& with_unit);

  // Frees that copy, except for a packed base that training reads too.
  void drop_packed();

  // Empty unless the model is ready to generate.
  const std::optional<nn::PackedFormat>& packed_format() const { return packed_format_; }

  // Changes whenever the model is packed, so that cached keys and values of older weights are not reused.
  int64_t weight_version() const { return weight_version_; }

  // The memory that the packed weights and adapters take on this rank.
  int64_t packed_bytes(const nn::PackedFormat& format) const;

 private:
  struct Stored {
    const hub::WeightFiles* files;  // Null for a parameter that no file holds.
    std::string name;
  };

  // `same_base` is null, or a model whose open base files and fingerprint this one shares.
  Model(const ModelOptions& options, Tuning tuning, const Model* same_base);
  const BaseIdentity* known_identity() const;
  void overlay(const fs::path& saved, std::optional<hub::WeightFiles> opened);
  BaseIdentity identify_base(const std::string& name, comm::Communicator& ranks) const;
  Stored locate(const layout::TensorSpec& spec) const;
  Stored locate_in_base(const layout::TensorSpec& spec) const;
  // Returns the names of the tensors that are to be copied.
  std::vector<std::string> check(const hub::WeightFiles& files, const fs::path& folder) const;
  std::vector<std::string> find_tower_tensors(const std::set<std::string>& unused,
                                              const fs::path& folder) const;
  std::string name_in_adapter(const std::string& parameter) const;
  std::string tied_name(const std::string& name) const;
  std::string name_of_parameter(const std::string& name, const Model& in) const;
  void require_separable() const;
  AdapterReader update_reader(const Model& adapted, const nn::PackedFormat& format, nn::RowReader read) const;
  DType packed_dtype(const layout::TensorSpec& spec, DType dtype) const;
  nn::Packing packing_from(const nn::PackedFormat& format, const AdapterReader::RowReader& read_own) const;
  nn::Packing packing_from_files(const nn::PackedFormat& format) const;
  void pack(const nn::Packing& packing, const UnitRunner& with_unit);

  ModelOptions options_;
  fs::path folder_;
  std::optional<hub::WeightFiles> base_;
  std::optional<hub::WeightFiles> resumed_;  // A checkpoint of the whole model, which is read in its place.
  std::optional<hub::WeightFiles> adapter_;
  nn::ModelConfig base_config_;
  Spelling base_spelling_;
  Spelling spelling_;  // That of `resumed_`, if there is one.
  std::vector<std::string> copied_tensors_, tower_tensors_;
  nn::ModelConfig config_;  // As the adapter changes it.
  nn::Decoder decoder_;
  AuxiliaryFiles auxiliary_files_;
  RandomKey fill_key_;
  std::optional<BaseIdentity> base_identity_;
  std::vector<std::unique_ptr<const Model>> other_adapters_;
  std::optional<nn::PackedFormat> packed_format_;
  int64_t weight_version_ = 0;
};

}  // namespace shoal::models
