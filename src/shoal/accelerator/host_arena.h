#pragma once

namespace shoal::accelerator {

// From now on, all but small CPU tensors of this process come from one arena on huge pages, which keeps its
// pages for reuse. Touching a fresh page costs more than filling it, and malloc either returns large blocks
// to the system or, told not to, strands them between small ones and grows with every step.
void use_host_arena();

}  // namespace shoal::accelerator
