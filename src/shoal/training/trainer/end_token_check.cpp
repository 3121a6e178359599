#include "shoal/training/trainer/end_token_check.h"

#include <algorithm>
#include <limits>

#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"

namespace shoal::trainer {
namespace {

// Tokens that pretraining never saw all get the same gradients, so their rows of the output layer end up
// nearly equal, or at zero. A token that is added later starts at the mean of all rows. The model cannot
// learn to prefer such a token while that layer is frozen. A row counts as untrained within this distance of
// another row, zero or the mean, relative to a typical row's norm. <|im_end|> is 0.015 from its nearest in
// SmolLM2-135M, and 0.14 after instruction tuning.
constexpr double kUntrainedDistance = 0.05;

constexpr int64_t kElementsAtOnce = 1 << 18;

layout::TensorSpec whole_head(const models::Model& model) {
  return model.parameters().find(model.config().head_weight())->unsplit();
}

// Each rank reads a share of the rows.
bool looks_untrained(const models::Model& model, const layout::TensorSpec& head, int64_t token,
                     comm::Communicator& world) {
  const int64_t rows = head.shape[0], width = head.shape[1];
  const auto read_rows = [&](int64_t begin, int64_t end) {
    return model.read_rows(head, {begin, end}).to(at::kFloat);
  };
  const at::Tensor own = read_rows(token, token + 1);
  auto nearest = own.square().sum().item<double>();  // Squared, as `lengths` are.
  double lengths = 0;
  at::Tensor sum = at::zeros_like(own, at::kDouble);
  const int64_t step = std::max<int64_t>(1, kElementsAtOnce / width);
  for (int64_t first = step * world.rank(); first < rows; first += step * world.size()) {
    const at::Tensor others = read_rows(first, std::min(rows, first + step));
    lengths += others.square().sum().item<double>();
    sum += others.sum(0);
    const at::Tensor distances = (others - own).square_().sum(1);
    if (token >= first && token < first + step) {
      distances[token - first].fill_(std::numeric_limits<float>::infinity());
    }
    nearest = std::min(nearest, distances.min().item<double>());
  }
  constexpr const char* kWhat = "checking the end token";
  lengths = comm::all_reduce_number(world, lengths, comm::Reduction::Sum, kWhat);
  world.all_reduce(sum, comm::Reduction::Sum, kWhat);
  nearest = std::min(nearest, (sum / rows - own).square().sum().item<double>());
  nearest = -comm::all_reduce_number(world, -nearest, comm::Reduction::Max, kWhat);
  return nearest < kUntrainedDistance * kUntrainedDistance * lengths / static_cast<double>(rows);
}

// transformers initializes the padding token's row to zero, and any training of the output layer moves it. A
// zero row therefore means a model with random weights, as in a trial run, which deserves only a warning.
bool is_new_padding(const models::Model& model, const layout::TensorSpec& head, int64_t token) {
  return token == model.config().padding_id && !model.read_rows(head, {token, token + 1}).any().item<bool>();
}

}  // namespace

void check_end_tokens(const models::Model& model, const data::Dataset& data, comm::Communicator& world) {
  if (const auto fault = data.never_ending_replies()) reject(*fault);
  const layout::TensorSpec head = whole_head(model);
  if (head.trainable) return;
  const std::string cause =
      concat(", which looks untrained in this model, and ", head.name,
             " is frozen, so the result may never stop generating; ",
             model.parameters().lora() ? "add --lora-train-full lm_head" : "narrow --freeze",
             ", or start from an instruction-tuned model");
  for (const int32_t token : data.end_tokens()) {
    if (!looks_untrained(model, head, token, world)) continue;
    const std::string fault = concat("rows end with the token ", data.describe_token(token), cause);
    require(is_new_padding(model, head, token), fault);
    log_warning(fault);
  }
  const std::optional<int32_t> last = data.usual_last_id();
  if (last && looks_untrained(model, head, *last, world))
    log_warning("the rows end with token ", *last, cause);
}

}  // namespace shoal::trainer
