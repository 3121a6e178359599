#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "shoal/core/random.h"

// Noise for training. Every value is a function of a key and an index, so it is the same in any batch, on any
// rank and on any device.
namespace shoal::ops {

// fp64 [keys, columns] on the device, in which row i is keys[i].uniform(0), keys[i].uniform(1) and so on.
at::Tensor uniform_rows(std::span<const RandomKey> keys, int64_t columns);

// A key for each token, with which the tokens of a sequence draw consecutive runs of `width` values from that
// sequence's key. A token's key starts at `first_column` of its run.
std::vector<RandomKey> token_keys(std::span<const int64_t> offsets, std::span<const RandomKey> keys,
                                  int64_t width, int64_t first_column = 0);

// Zeroes a share of x [keys, columns], those elements whose uniform_rows are below the probability, and
// scales up the rest.
at::Tensor dropout(const at::Tensor& x, double probability, std::span<const RandomKey> keys);

}  // namespace shoal::ops
