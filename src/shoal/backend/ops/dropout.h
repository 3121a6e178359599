#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "shoal/core/random.h"

// Counter-based randomness for training. Every value is a function of a key and an index, so it is the same
// in any batch, on any rank and on any device.
namespace shoal::ops {

// fp64 [keys, columns] on the device, in which row i is keys[i].uniform(0), keys[i].uniform(1) and so on.
at::Tensor uniform_rows(std::span<const RandomKey> keys, int64_t columns);

// Derives a key for each token from its sequence's key. The token at position p draws that sequence's values
// from index p x width + first_column on, so a tensor-parallel rank can draw only its own columns.
std::vector<RandomKey> token_keys(std::span<const int64_t> offsets, std::span<const RandomKey> keys,
                                  int64_t width, int64_t first_column = 0);

// Zeroes the elements of x [keys, columns] whose value in uniform_rows is below the probability, and divides
// the rest by 1 - probability.
at::Tensor dropout(const at::Tensor& x, double probability, std::span<const RandomKey> keys);

}  // namespace shoal::ops
