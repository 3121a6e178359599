#pragma once

namespace shoal::comm {

// Max passes a NaN on, as a sum does.
enum class Reduction { Sum, Max };

}  // namespace shoal::comm
