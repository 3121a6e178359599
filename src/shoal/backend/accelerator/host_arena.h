#pragma once

namespace shoal::accelerator {

// Makes all but small CPU tensors come from one arena on huge pages, which keeps freed pages for reuse. A
// page fault costs more than filling the page, and malloc either returns large blocks to the system or, if
// told not to, fragments and grows with every step.
void use_host_arena();

// Makes malloc return its free pages to the system. The memory in which a model was first loaded cannot be
// reused by the arena or a GPU, and would otherwise stay resident.
void trim_host_heap();

}  // namespace shoal::accelerator
