// Scores windows of text. WINDOWS is JSON, a list of lists of token ids. Each adds a line to LOSSES: the sum
// of the negative log-probabilities of its tokens but the first. Usage: bench_perplexity MODEL fp16|int8|int4
// WINDOWS LOSSES
#include <ATen/ATen.h>

#include <fstream>
#include <iostream>
#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/communicator.h"
#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"
#include "shoal/inference/model_runner.h"

namespace shoal {
namespace {

double loss_of(inference::ModelRunner& runner, const std::vector<int64_t>& ids) {
  const int64_t count = std::ssize(ids);
  inference::ModelInput pass{ids, {{0, count}}, {count}, std::vector<int64_t>(count - 1)};
  std::vector<int32_t>& blocks = pass.chunks[0].blocks;
  blocks.resize(ceil_div(count, layout::kBlockTokens));
  std::iota(blocks.begin(), blocks.end(), 0);
  std::iota(pass.wanted.begin(), pass.wanted.end(), 0);
  const at::Tensor next = at::tensor(ids, at::kLong).narrow(0, 1, count - 1).unsqueeze(1);
  return -runner.logits(pass).log_softmax(1).gather(1, next).sum(at::kDouble).item<double>();
}

void score(const std::string& name, std::string_view weights, const fs::path& file, const fs::path& losses) {
  require(weights == "fp16" || quantization_named(weights), "there are no weights ", weights);
  accelerator::configure_process(threads_for_rank({}));
  const auto windows = Json::parse(read_file(file)).get<std::vector<std::vector<int64_t>>>();
  inference::ModelRunner runner(
      {.name = name, .dtype = DType::Fp16, .quantization = quantization_named(weights)}, comm::single_rank());
  const int64_t blocks = ceil_div(std::ssize(windows.at(0)), layout::kBlockTokens);
  runner.load({.blocks = blocks, .sliding_blocks = blocks, .states = 1});
  std::ofstream out(losses, std::ios::app);
  for (const std::vector<int64_t>& ids : windows) out << Json(loss_of(runner, ids)) << '\n' << std::flush;
  ensure(out.good(), "cannot write ", losses);
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {
  try {
    shoal::require(argc == 5, "usage: bench_perplexity MODEL fp16|int8|int4 WINDOWS LOSSES");
    shoal::score(argv[1], argv[2], argv[3], argv[4]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
