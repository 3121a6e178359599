#include "shoal/training/optim/loss_scale.h"

#include <gmock/gmock.h>

#include <string_view>
#include <vector>

namespace shoal::optim {
namespace {

using ::testing::ElementsAre;

constexpr config::LossScaleSettings kDynamic{
    .dynamic = true, .initial_scale = 16, .min_scale = 2, .window = 2};

// The scale after each step: 'x' overflows and '.' does not.
std::vector<double> scales(LossScaler& scaler, std::string_view steps) {
  std::vector<double> result;
  for (const char step : steps) {
    scaler.update(step == 'x');
    result.push_back(scaler.scale());
  }
  return result;
}

TEST(LossScaler, DoublesAfterEachWindowOfCleanSteps) {
  LossScaler scaler(kDynamic);
  EXPECT_THAT(scales(scaler, "......x..."), ElementsAre(16, 16, 32, 32, 64, 64, 64, 64, 64, 128));
}

TEST(LossScaler, HalvesOnceTheHysteresisIsSpentAndUntilADoublingRefillsIt) {
  LossScaler scaler(kDynamic);
  EXPECT_THAT(scales(scaler, "x.x.x...xx"), ElementsAre(16, 16, 8, 8, 4, 4, 4, 8, 8, 4));
}

TEST(LossScaler, ConsecutiveHysteresisForgivesLoneOverflows) {
  config::LossScaleSettings settings = kDynamic;
  settings.consecutive_hysteresis = true;
  LossScaler scaler(settings);
  EXPECT_THAT(scales(scaler, "x.x.xx"), ElementsAre(16, 16, 16, 16, 16, 8));
}

TEST(LossScaler, StopsAtItsFloor) {
  LossScaler scaler(kDynamic);
  EXPECT_THAT(scales(scaler, "xxxxx"), ElementsAre(16, 8, 4, 2, 2));
}

TEST(LossScaler, GivesUpAfterFiveSkipsInARowAtItsFloor) {
  for (const auto& [settings, steps] :
       {std::pair{kDynamic, "xxxxxxxx"}, std::pair{config::LossScaleSettings{}, "xxxx.xxxx"}}) {
    LossScaler first(settings), resumed(settings);
    scales(first, steps);
    resumed.restore(LossScaler::State::from_json(first.state().to_json()));
    const auto check = [&] { resumed.refuse_endless_skips("head", DType::Fp16); };
    EXPECT_NO_THROW(check());
    scales(resumed, "x");
    EXPECT_THAT(check, ::testing::ThrowsMessage<Error>(::testing::ContainsRegex("5 steps in a row.*head")));
  }
}

TEST(LossScaler, AFixedScaleNeverMoves) {
  EXPECT_EQ(LossScaler({}).scale(), 1);
  LossScaler scaler({.initial_scale = 128, .window = 1});
  scaler.restore(LossScaler(kDynamic).state());
  EXPECT_THAT(scales(scaler, "xxx..."), ::testing::Each(128));
}

TEST(LossScaler, ContinuesFromItsStateAtAnyStep) {
  constexpr std::string_view kSteps = "x.x...x....xx.";
  for (size_t stop = 0; stop < kSteps.size(); ++stop) {
    LossScaler first(kDynamic);
    scales(first, kSteps.substr(0, stop));
    LossScaler second(kDynamic);
    second.restore(LossScaler::State::from_json(first.state().to_json()));
    EXPECT_EQ(scales(second, kSteps.substr(stop)), scales(first, kSteps.substr(stop))) << stop;
  }
}

}  // namespace
}  // namespace shoal::optim
