#include "shoal/models/family.h"

// Kimi-K2 is DeepSeek-V3 under another name.
shoal::nn::ModelConfig shoal::models::families::kimi_k2(nn::Fields& config) { return deepseek_v3(config); }
