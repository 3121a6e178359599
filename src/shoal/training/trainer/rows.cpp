#include "shoal/training/trainer/rows.h"

#include <algorithm>

#include "shoal/backend/comm/numbers.h"
#include "shoal/models/folder.h"

namespace shoal::trainer {

int64_t row_length_limit(const RowOptions& rows, const nn::ModelConfig& model) {
  // A table of learned positions has no row for a later token.
  return model.learned_positions ? std::min(rows.seq_len, model.max_positions) : rows.seq_len;
}

RowReader::RowReader(const RowOptions& rows, const fs::path& model_folder, const nn::ModelConfig& model,
                     const std::optional<fs::path>& adapter, comm::Communicator& world)
    : world_(world) {
  // An adapter that has its own tokenizer generates with it, so it must also train with it.
  options_.model_folder = adapter && models::has_tokenizer(*adapter) ? *adapter : model_folder;
  options_.vocabulary_size = model.vocabulary_size;
  options_.seq_len = row_length_limit(rows, model);
  options_.chat_template = rows.chat_template;
  if (adapter && !rows.chat_template) {
    options_.chat_template = models::adapters_chat_template(*adapter, options_.model_folder);
  }
  options_.columns = rows.columns;
  options_.train_on = rows.train_on;
  options_.ignored_fields = rows.ignored_fields;
  options_.long_rows = rows.long_rows;
  options_.truncates_token_ids = rows.seq_len_given;
  options_.adds_to_cache = rows.adds_to_cache;
  options_.objective = rows.objective;
  options_.max_new_tokens = rows.max_new_tokens;
}

data_files::DataFiles RowReader::find(const std::vector<fs::path>& names, data_files::Use use,
                                      const fs::path& output) const {
  constexpr const char* kWhat = "finding the data";
  std::vector<uint8_t> message;
  if (world_.rank() == 0) {
    const auto [paths, hub_names] = data_files::resolve(names, use, output);
    // Unlike JSON's text, CBOR carries names that are not UTF-8.
    message = Json::to_cbor(Json::array({std::vector<std::string>(paths.begin(), paths.end()), hub_names}));
  }
  world_.await(/*root=*/0, kWhat);
  comm::broadcast_numbers(world_, message, /*root=*/0, kWhat);
  const Json found = Json::from_cbor(message);
  const auto paths = found.at(0).get<std::vector<std::string>>();
  return {{paths.begin(), paths.end()}, found.at(1).get<std::vector<std::string>>()};
}

data::Dataset RowReader::read(const std::vector<fs::path>& files, std::optional<double> eval_split) const {
  constexpr const char* kWhat = "reading the data";
  const auto sum = [this](std::span<int64_t> numbers) {
    comm::all_reduce_numbers(world_, numbers, comm::Reduction::Sum, kWhat);
  };
  const auto broadcast = [this](std::span<std::byte> bytes) {
    world_.broadcast(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte), /*root=*/0, kWhat);
  };
  const auto await_first = [this] { world_.await(/*root=*/0, kWhat); };
  data::DataOptions options = options_;
  options.files = files;
  options.eval_split = eval_split;
  return data::Dataset(std::move(options), {world_.rank(), world_.size(), sum, broadcast, await_first});
}

}  // namespace shoal::trainer
