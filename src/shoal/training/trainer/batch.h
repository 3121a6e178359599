#pragma once

#include <span>
#include <vector>

#include "shoal/io/data/sample.h"
#include "shoal/nn/decoder.h"

namespace shoal::trainer {

// The places in a step's rows that one rank takes, for each micro-batch. All ranks get the same number of
// micro-batches, so in a short step some are short or empty.
std::vector<layout::Range> share_of_step(int64_t rows, int64_t micro_batch, int rank, int ranks);

struct MicroBatch {
  nn::Batch inputs;
  at::Tensor targets;  // The next token, for each of inputs.wanted.
  int64_t tokens = 0;
};

// `noise` has a dropout key for each sample, or none. Without samples, the batch is one token that nothing is
// asked of, because a rank with no rows must still take part in the pass.
MicroBatch make_micro_batch(std::span<const data::Sample> samples, std::vector<RandomKey> noise);

}  // namespace shoal::trainer
