#pragma once

namespace shoal::accelerator {

// From now on, all but small CPU tensors of this process come from one arena on huge pages, which keeps its
// pages for reuse. Touching a fresh page costs more than filling it, and malloc either returns large blocks
// to the system or, told not to, strands them between small ones and grows with every step.
void use_host_arena();

// Makes malloc return its free pages to the system. What a model's first weights leave behind there is of no
// use to the arena or to a GPU, and would stay resident for as long as the process runs.
void trim_host_heap();

}  // namespace shoal::accelerator
