#include "shoal/nn/wanted_tokens.h"

namespace shoal::nn {

WantedTokens::WantedTokens(const Batch& whole)
    : metadata_(*whole.attention_metadata),
      batch_{.ids = whole.ids.index_select(0, whole.wanted),
             .offsets = {0},
             .wanted = at::arange(whole.wanted.numel(), whole.wanted.options()),
             .attention_metadata = &metadata_,
             .adapters = whole.adapters} {
  const at::Tensor on_host = whole.wanted.cpu();
  const std::span wanted(on_host.const_data_ptr<int64_t>(), on_host.numel());
  size_t sequence = 0;
  for (size_t next = 0; next < wanted.size();) {
    const int64_t first = wanted[next];
    while (whole.offsets[sequence + 1] <= first) ++sequence;
    int64_t end = first;
    for (; next < wanted.size() && wanted[next] == end && end < whole.offsets[sequence + 1]; ++next) ++end;

    const auto narrow = [&](layout::PagedChunk chunk) {
      chunk.cached += first - whole.offsets[sequence];
      chunk.count = end - first;
      return chunk;
    };
    chunks_.push_back(narrow(metadata_.chunks[sequence]));
    sliding_chunks_.push_back(narrow(metadata_.sliding_chunks[sequence]));
    lengths_.push_back(metadata_.lengths[sequence]);
    batch_.offsets.push_back(static_cast<int64_t>(next));
  }

  on_device_ = ops::DeviceChunks::if_useful(chunks_);
  sliding_on_device_ = ops::DeviceChunks::if_useful(sliding_chunks_);
  metadata_.chunks = chunks_;
  metadata_.sliding_chunks = sliding_chunks_;
  metadata_.lengths = lengths_;
  metadata_.on_device = on_device_ ? &*on_device_ : nullptr;
  metadata_.sliding_on_device = sliding_on_device_ ? &*sliding_on_device_ : nullptr;
}

}  // namespace shoal::nn
