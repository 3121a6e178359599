// usage: act_as_ranks RANKS SCENE
// Plays a scene on RANKS processes, or as one rank if the environment says so.
#include <ATen/ATen.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "shoal/backend/comm/world.h"
#include "shoal/core/error.h"
#include "shoal/core/rank_environment.h"
#include "shoal/frontends/launch/local.h"
#include "shoal/frontends/launch/report.h"
#include "shoal/frontends/launch/signals.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;
using comm::Communicator;

void say(const Communicator& world, const std::string& text) {
  std::cout << concat(world.rank(), " ", text, "\n") << std::flush;
}

[[noreturn]] void hang() {
  while (true) ::pause();
}

int64_t total(Communicator& world, int64_t value) {
  const at::Tensor values = at::full({1}, value, at::kLong);
  world.all_reduce(values, comm::Reduction::Sum, "the total");
  return values.item<int64_t>();
}

// Steps until asked to stop, and then saves for as long as standard input stays open.
void train(Communicator& world) {
  launch::catch_stop_signals();
  const at::Tensor weights = at::ones({200 << 20}, at::kByte);
  say(world, concat("ready ", ::getpid()));
  while (total(world, launch::stop_requested()) < world.size()) std::this_thread::sleep_for(5ms);
  say(world, "saving");
  if (world.rank() > 0) return;
  std::cin.get();
  say(world, "saved");
}

// What rank 1 does while the others wait for it.
void misbehave(std::shared_ptr<Communicator> world, const std::string& scene) {
  if (scene == "mismatch") world->barrier("something else");
  if (scene == "crash") std::raise(SIGUSR1);
  if (scene == "stall") hang();
  if (scene == "freeze") std::raise(SIGSTOP);
  if (scene == "exit") ::_exit(7);
  if (scene == "fail-slowly") {
    world.reset();
    std::this_thread::sleep_for(500ms);
  }
  if (scene.starts_with("fail")) fail("the disk is full\non two lines");
}

int play(const std::string& scene) {
  if (scene == "fail-before-joining" && rank_from_environment()->rank == 1) reject("no such file");
  std::shared_ptr<Communicator> world = comm::join_world();
  if (scene == "sum") {
    say(*world, concat("of ", world->size(), ": ", total(*world, world->rank() + 1)));
  } else if (scene.starts_with("train")) {
    train(*world);
    if (scene == "train-and-return-signal") return 128 + SIGTERM;
  } else if (scene == "outlast") {
    world->barrier("the last step");
    if (world->rank() == 0) std::this_thread::sleep_for(3s);
  } else if (scene == "all-reject") {
    reject("no such file");
  } else if (world->rank() == 1) {
    misbehave(std::move(world), scene);
  } else if (scene == "fail-while-others-hang") {
    hang();
  } else if (scene == "freeze") {
    world->await(1, "the user");
  } else {
    world->barrier("the step");
  }
  return 0;
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv, argv + argc);
    const int ranks = std::stoi(arguments.at(1));
    if (ranks != 1 && !shoal::rank_from_environment()) {
      return shoal::launch::run_local_ranks(ranks, arguments);
    }
    return shoal::play(arguments.at(2));
  } catch (const std::exception& error) {
    return shoal::launch::report_failure(error);
  }
}
