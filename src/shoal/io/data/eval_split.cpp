#include "shoal/io/data/eval_split.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/random.h"

namespace shoal::data {
namespace {

// A distinct random number for each row. It must never change, or a resumed run would hold out other rows.
uint64_t ticket_of(int64_t row) {
  constexpr RandomKey kKey = RandomKey(0).with("evaluation split");
  return kKey.bits(row);
}

}  // namespace

EvalSplit::EvalSplit(int64_t rows, double size) {
  require(size > 0 && (size < 1 || size == std::floor(size)), "--eval-split is ", size,
          "; give a number of rows such as 200, or a share such as 0.05");
  const double count = size < 1 ? std::max(1.0, std::round(size * static_cast<double>(rows))) : size;
  require(count < static_cast<double>(rows), "--eval-split ", size,
          " leaves nothing to train on, since the data has ", rows, rows == 1 ? " row" : " rows",
          "; lower it");
  std::vector<uint64_t> tickets(rows);
  for (int64_t row = 0; row < rows; ++row) tickets[row] = ticket_of(row);
  const auto last_held = tickets.begin() + static_cast<int64_t>(count) - 1;
  std::ranges::nth_element(tickets, last_held);
  highest_ticket_ = *last_held;
}

bool EvalSplit::holds(int64_t row) const { return ticket_of(row) <= highest_ticket_; }

}  // namespace shoal::data
