#include "shoal/training/trainer/read_rows.h"

#include "shoal/backend/comm/numbers.h"

namespace shoal::trainer {
namespace {

// An adapter continues training with the chat template that it was trained with.
RowOptions row_options(const TrainOptions& options, const fs::path& model_folder) {
  RowOptions rows = options.rows;
  if (rows.chat_template || !options.model.adapter) return rows;
  const fs::path own = *options.model.adapter / models::kChatTemplate;
  const fs::path base = model_folder / models::kChatTemplate;
  if (fs::exists(own) && !(fs::exists(base) && read_file(base) == read_file(own))) rows.chat_template = own;
  return rows;
}

}  // namespace

data::Dataset read_rows(const std::vector<fs::path>& files, std::optional<double> eval_split,
                        const TrainOptions& options, const models::ModelMetadata& model,
                        comm::Communicator& world) {
  const auto sum = [&](std::span<int64_t> findings) {
    comm::all_reduce_numbers(world, findings, comm::Reduction::Sum, "checking the data");
  };
  // An adapter that has its own tokenizer generates with it, so it must also train with it.
  const std::optional<fs::path>& adapter = options.model.adapter;
  const fs::path& text_folder = adapter && models::has_tokenizer(*adapter) ? *adapter : model.folder;
  data::DataOptions reading =
      data_options(files, row_options(options, text_folder), text_folder, model.config);
  reading.eval_split = eval_split;
  return data::Dataset(std::move(reading), {world.rank(), world.size(), sum});
}

}  // namespace shoal::trainer
