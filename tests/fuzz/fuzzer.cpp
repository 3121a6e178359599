// libFuzzer's side of the targets. SHOAL_FUZZ_TARGET names one, and SHOAL_FUZZ_FOLDER its folder.
#include <array>
#include <random>

#include "shoal/core/json.h"
#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "targets.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

namespace shoal::fuzz {
namespace {

// A walk down from the root that may stop anywhere, so a long list gets no more attention than a short one.
Json& pick_value(Json& value, std::minstd_rand& random) {
  if (!value.is_structured() || value.empty() || random() % 6 == 0) return value;
  return pick_value(*std::next(value.begin(), random() % value.size()), random);
}

// Changing bytes mostly breaks the syntax, whereas this leaves JSON that is wrong in meaning.
void mutate_value(Json& root, std::minstd_rand& random) {
  static const Json awkward = Json::parse(R"([null, true, false, 0, -1, 1, 3, 0.5, 1e30, -1e30, 1e-320, 65536,
      16777216, 2147483647, 2147483648, 9223372036854775807, -9223372036854775808, 18446744073709551615, "", " ",
      "auto", "\u0000", "é", "../x", [], {}, [[]], [null], [-1], [""], {"": null}])");
  const Json other = pick_value(root, random);
  Json& value = pick_value(root, random);
  const auto choice = random() % 4;
  if (choice == 0) {
    value = other;
  } else if (choice == 1 && value.is_structured() && !value.empty()) {
    value.erase(std::next(value.begin(), random() % value.size()));
  } else if (choice == 2 && value.is_array()) {
    value.push_back(other);
  } else {
    value = awkward[random() % awkward.size()];
  }
}

}  // namespace
}  // namespace shoal::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  std::minstd_rand random(seed);
  shoal::Json json = shoal::Json::parse(data, data + size, nullptr, /*allow_exceptions=*/false);
  if (!json.is_structured() || random() % 3 == 0) return LLVMFuzzerMutate(data, size, room);
  shoal::fuzz::mutate_value(json, random);
  return json.dump().copy(reinterpret_cast<char*>(data), room);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shoal;
  static const fuzz::Target target = fuzz::target_named(environment("SHOAL_FUZZ_TARGET").value_or(""));
  static const fs::path folder = environment("SHOAL_FUZZ_FOLDER").value();
  mute_log(true);
  try {
    target({reinterpret_cast<const char*>(data), size}, folder);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  return 0;
}
