#pragma once

namespace shoal::accelerator {

// Names this rank's GPU, in place of its local rank. It has no effect once device() has been called.
void ask_for_gpu(int index);

// Which of the `count` visible GPUs is this rank's, or an InputError if it has none.
int gpu_index(int count);

}  // namespace shoal::accelerator
