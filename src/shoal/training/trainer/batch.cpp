#include "shoal/training/trainer/batch.h"

#include "shoal/backend/accelerator/device.h"

namespace shoal::trainer {

std::vector<layout::Range> share_of_step(int64_t rows, int64_t micro_batch, int rank, int ranks) {
  std::vector<layout::Range> shares;
  for (int64_t first = 0; first < rows; first += micro_batch * ranks) {
    const int64_t count = std::min(micro_batch * ranks, rows - first);
    shares.push_back({first + count * rank / ranks, first + count * (rank + 1) / ranks});
  }
  return shares;
}

MicroBatch make_micro_batch(std::span<const data::Sample> samples, std::vector<RandomKey> noise) {
  std::vector<int64_t> ids, wanted, targets, offsets = {0};
  for (const data::Sample& sample : samples) {
    for (size_t i = 1; i < sample.labels.size(); ++i) {
      if (sample.labels[i] == data::kIgnoredLabel) continue;
      wanted.push_back(static_cast<int64_t>(ids.size() + i - 1));
      targets.push_back(sample.labels[i]);
    }
    ids.insert(ids.end(), sample.ids.begin(), sample.ids.end());
    offsets.push_back(std::ssize(ids));
  }
  const int64_t tokens = std::ssize(ids);
  if (samples.empty()) {
    ids = {0};
    offsets = {0, 1};
  }
  return {{accelerator::upload(ids), offsets, std::move(noise), accelerator::upload(wanted)},
          accelerator::upload(targets),
          tokens};
}

}  // namespace shoal::trainer
