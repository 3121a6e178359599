#include "shoal/io/data/order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/core/random.h"

namespace shoal::data {

BatchOrder::BatchOrder(int64_t rows, int64_t rows_per_step, std::optional<uint64_t> shuffle_seed)
    : rows_(rows), rows_per_step_(rows_per_step), shuffle_seed_(shuffle_seed) {
  ensure(rows > 0 && rows_per_step > 0, "cannot take ", rows, " rows in steps of ", rows_per_step);
}

int64_t BatchOrder::steps_per_epoch() const { return ceil_div(rows_, rows_per_step_); }

std::vector<int64_t> BatchOrder::next(Position& position) {
  // A run may resume on a data set that is shorter than its saved position.
  if (position.row >= rows_) position = {.epoch = position.epoch + 1};

  std::vector<int64_t> batch(std::min(rows_per_step_, rows_ - position.row));
  if (shuffle_seed_) {
    if (shuffled_epoch_ != position.epoch) shuffle(position.epoch);
    std::copy_n(permutation_.begin() + position.row, batch.size(), batch.begin());
  } else {
    std::iota(batch.begin(), batch.end(), position.row);
  }

  position.row += std::ssize(batch);
  if (position.row == rows_) position = {.epoch = position.epoch + 1};
  return batch;
}

// Fisher-Yates, written out because std::shuffle differs between standard libraries.
void BatchOrder::shuffle(int64_t epoch) {
  const RandomKey key = RandomKey(*shuffle_seed_).with("row order").with(epoch);
  permutation_.resize(rows_);
  std::iota(permutation_.begin(), permutation_.end(), 0);
  for (int64_t last = rows_ - 1; last > 0; --last) {
    std::swap(permutation_[last], permutation_[key.bits(last) % (last + 1)]);
  }
  shuffled_epoch_ = epoch;
}

std::vector<bool> split_for_evaluation(int64_t rows, double size) {
  require(size > 0 && (size < 1 || size == std::floor(size)), "--eval-split is ", size,
          "; give a number of rows such as 200, or a share such as 0.05");
  const double count = size < 1 ? std::max(1.0, std::round(size * static_cast<double>(rows))) : size;
  require(count < static_cast<double>(rows), "--eval-split ", size,
          " leaves nothing to train on, since the data has ", rows, rows == 1 ? " row" : " rows",
          "; lower it");
  // Gives each row a distinct number. It must never change, or a resumed run would hold out other rows.
  constexpr RandomKey kKey = RandomKey(0).with("evaluation split");
  std::vector<uint64_t> numbers(rows);
  for (int64_t row = 0; row < rows; ++row) numbers[row] = kKey.bits(row);
  const auto highest = numbers.begin() + static_cast<int64_t>(count) - 1;
  std::ranges::nth_element(numbers, highest);
  std::vector<bool> is_held_out(rows);
  for (int64_t row = 0; row < rows; ++row) is_held_out[row] = kKey.bits(row) <= *highest;
  return is_held_out;
}

}  // namespace shoal::data
