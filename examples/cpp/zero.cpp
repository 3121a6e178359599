// zero CONFIG STEPS CHECKPOINT: fits a small residual network to a curve, and continues from the checkpoint
// if it exists.
#include <ATen/ATen.h>
#include <shoal/trainer.h>

#include <iomanip>
#include <iostream>

namespace {

constexpr int64_t kWidth = 37;
constexpr size_t kBlocks = 3;

at::Tensor weight(int64_t outputs, int64_t inputs) {
  return (at::randn({outputs, inputs}) / std::sqrt(inputs)).requires_grad_();
}

struct Network {
  Network() {
    for (size_t block = 0; block < kBlocks; ++block) {
      weights.push_back(weight(kWidth, kWidth));
      biases.push_back(at::zeros({kWidth}).requires_grad_());
    }
  }

  shoal::Trainer::Model parameters() const {
    shoal::Trainer::Model model{.shared = {{"input", input}, {"output", output}}};
    for (size_t block = 0; block < kBlocks; ++block) {
      const std::string name = "blocks." + std::to_string(block);
      model.blocks.push_back({{name + ".weight", weights[block]}, {name + ".bias", biases[block]}});
    }
    return model;
  }

  at::Tensor forward(shoal::Trainer& trainer, const at::Tensor& x) const {
    at::Tensor hidden = at::linear(x, input);
    for (size_t block = 0; block < kBlocks; ++block) {
      hidden = hidden + trainer.run_block(
                            block, [&] { return at::linear(hidden, weights[block], biases[block]).tanh(); });
    }
    return at::linear(hidden, output);
  }

  at::Tensor input = weight(kWidth, 1);
  at::Tensor output = weight(1, kWidth);
  std::vector<at::Tensor> weights, biases;
};

void train(const std::filesystem::path& config, int64_t steps, const std::filesystem::path& checkpoint) {
  const shoal::Ranks ranks;
  at::manual_seed(0);
  const Network network;
  shoal::Trainer trainer(ranks, network.parameters(), config, steps);
  if (std::filesystem::exists(checkpoint)) trainer.load(checkpoint);

  const auto loss = [&](int64_t micro_batch) {
    // The data is one endless list of points, of which each micro-batch of each rank takes the next few.
    const int64_t rows = trainer.micro_batch_size();
    const int64_t turn = trainer.steps_taken() * trainer.micro_batches() + micro_batch;
    const int64_t first = (turn * ranks.size() + ranks.rank()) * rows;
    const at::Tensor x = at::arange(first, first + rows).sin().unsqueeze(1).to(ranks.device());
    return at::mse_loss(network.forward(trainer, x.to(trainer.dtype())).to(at::kFloat), (3 * x).cos());
  };
  while (trainer.steps_taken() < steps) {
    const shoal::Trainer::Step step = trainer.step(loss);
    if (ranks.rank() != 0) continue;
    std::cout << std::setprecision(8) << "step " << trainer.steps_taken() << ": loss " << step.loss
              << ", gradient norm " << step.gradient_norm << '\n';
  }
  trainer.save(checkpoint);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw shoal::InputError("usage: zero CONFIG STEPS CHECKPOINT");
  train(argv[1], std::stol(argv[2]), argv[3]);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
