#include "shoal/training/zero/zenflow_interval.h"

#include <bit>
#include <cmath>

#include "shoal/training/zero/zenflow_columns.h"

namespace shoal::zero {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

// A checkpoint stores kernels::Adam as its floats, in the order of their declaration.
using Coefficients = std::array<float, 9>;

// Each digit holds four columns, with the first in the lowest bit.
std::string to_hex(const std::vector<bool>& columns) {
  std::string digits;
  for (size_t first = 0; first < columns.size(); first += 4) {
    size_t digit = 0;
    for (size_t bit = 0; bit < 4 && first + bit < columns.size(); ++bit) {
      digit |= (columns[first + bit] ? 1U : 0U) << bit;
    }
    digits += kHexDigits[digit];
  }
  return digits;
}

std::vector<bool> from_hex(const std::string& digits, int64_t count) {
  std::vector<bool> columns(digits.empty() ? 0 : count);
  for (size_t i = 0; i < columns.size(); ++i) {
    columns[i] = (kHexDigits.find(digits.at(i / 4)) >> i % 4 & 1U) != 0;
  }
  return columns;
}

void write_values(const ParamShard& shard, layout::Range part, const optim::Values& values) {
  shard.assign(part, values.master);
  for (size_t i = 0; i < values.state.size(); ++i) shard.write(optimizer_state(i), part, values.state[i]);
}

// Without ZenFlow the whole matrix has one step count, which is that of the important columns.
void rescale_unimportant_moments(const ParamShard& shard, const ZenFlowInterval& interval, layout::Range part,
                                 const optim::Values& values) {
  const int64_t updates = interval.unimportant_updates + (interval.sum_is_pending() ? 1 : 0);
  const std::array<double, 2> factors = moment_factors(*interval.rule, updates, shard.steps);
  const at::Tensor important = indices_of_columns(shard.spec(), part, interval.important);
  for (size_t i = 0; i < factors.size(); ++i) {
    const at::Tensor kept = values.state[i].index_select(0, important);
    values.state[i].mul_(factors[i]).index_copy_(0, important, kept);
  }
}

}  // namespace

LargeJson ZenFlowInterval::to_json() const {
  LargeJson saved = {{"important", to_hex(important)},
                     {"selection_due", selection_due},
                     {"summed", summed},
                     {"rest_updates", unimportant_updates},
                     {"next_pending", next_pending},
                     {"masses", {important_score, unimportant_score}}};
  if (rule) saved["rule"] = std::bit_cast<Coefficients>(*rule);
  return saved;
}

ZenFlowInterval ZenFlowInterval::from_json(const LargeJson& saved, const layout::TensorSpec& spec) {
  ZenFlowInterval interval{.important = from_hex(saved.at("important"), count_columns(spec)),
                           .selection_due = saved.at("selection_due"),
                           .summed = saved.at("summed"),
                           .unimportant_updates = saved.at("rest_updates"),
                           .next_pending = saved.at("next_pending"),
                           .important_score = saved.at("masses").at(0),
                           .unimportant_score = saved.at("masses").at(1)};
  if (saved.contains("rule")) interval.rule = std::bit_cast<kernels::Adam>(saved["rule"].get<Coefficients>());
  return interval;
}

optim::Values with_pending_updates(const ParamShard& shard, const ZenFlowInterval& interval,
                                   layout::Range part, const StateSource& source) {
  const auto read = [&](ModelState state) { return shard.read(state, part, at::kCPU); };
  optim::Values now{read(kMaster), {read(optimizer_state(0)), read(optimizer_state(1))}};
  if (!interval.has_pending_updates()) return now;

  optim::Values ended{interval.next_pending ? source(shard, kNextMaster, part) : now.master.clone(),
                      {now.state[0].clone(), now.state[1].clone()}};
  if (interval.sum_is_pending()) {
    optim::apply_formula(*interval.rule, 1 / static_cast<float>(interval.summed),
                         {source(shard, kGradientSum, part), ended, ended});
  }
  // The important columns have had every step's update already.
  const at::Tensor important = indices_of_columns(shard.spec(), part, interval.important);
  const auto keep_important = [&](const at::Tensor& into, const at::Tensor& from) {
    into.index_copy_(0, important, from.index_select(0, important));
  };
  keep_important(ended.master, now.master);
  for (size_t i = 0; i < now.state.size(); ++i) keep_important(ended.state[i], now.state[i]);
  return ended;
}

ZenFlowInterval resume_interval(const ParamShard& shard, ZenFlowInterval saved,
                                const StateSource& checkpoint) {
  ZenFlowInterval due_now = saved;
  if (shard.defers_updates()) due_now.summed = 0;
  (shard.find_state(kNextMaster) ? due_now : saved).next_pending = false;
  for (const layout::Range chunk : layout::chunks_of(shard.range())) {
    if (const at::Tensor masters = checkpoint(shard, kTrainingMaster, chunk); masters.defined()) {
      shard.assign(chunk, masters);
    }
    if (shard.defers_updates() && !due_now.next_pending) continue;
    const optim::Values values = with_pending_updates(shard, due_now, chunk, checkpoint);
    if (!shard.defers_updates() && saved.rule && !saved.important.empty()) {
      rescale_unimportant_moments(shard, saved, chunk, values);
    }
    write_values(shard, chunk, values);
  }
  return saved;
}

std::array<double, 2> moment_factors(const kernels::Adam& adam, int64_t from, int64_t to) {
  const auto factor = [&](const kernels::Average& average) {
    const double beta = 1.0 - average.new_share;
    return from == 0 ? 1 : (1 - std::pow(beta, to)) / (1 - std::pow(beta, from));
  };
  return {factor(adam.first), factor(adam.second)};
}

}  // namespace shoal::zero
