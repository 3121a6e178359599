#include "shoal/core/json.h"

#include "support/scratch.h"

namespace shoal {
namespace {

using testing::is_rejected_with;

TEST(Json, IntegersOfAnySizeKeepTheirDigits) {
  const std::string text =
      concat(R"({"a":[1,100000000000000000001,-2.5,"9\" 99999999999999999999999",-9223372036854775809],)",
             R"("b":18446744073709551615,"c":18446744073709551616,"d":-)", std::string(400, '7'), "}");
  const Json value = parse_json(text, "input");
  EXPECT_EQ(value.dump(), text);
  EXPECT_EQ(concat(value), text);
  EXPECT_EQ(verbatim_number(value["c"]), "18446744073709551616");
  EXPECT_EQ(value["b"], UINT64_MAX);
  EXPECT_EQ(parse_json("100000000000000000001.0", "input"), 1e20);
}

TEST(Json, DumpsAsTheLibraryDoes) {
  const std::string text =
      R"({"a": [], "b": {}, "c": [1, -2, 0.5, 1e300, [null, {"é\n": true}]], "d": "🐟"})";
  for (const int indent : {-1, 0, 2}) {
    for (const bool ensure_ascii : {false, true}) {
      EXPECT_EQ(parse_json(text, "input").dump(indent, ' ', ensure_ascii),
                LargeJson::parse(text).dump(indent, ' ', ensure_ascii));
    }
  }
}

TEST(Json, OnlyTheLooseParserTakesWhatIsNotJson) {
  for (const char* text : {"[NaN,1]", "[2,Infinity]", "-Infinity", "[1e999]"}) {
    EXPECT_EQ(parse_loose_json(text, "input").dump(), text);
    EXPECT_THAT([&] { parse_json(text, "input"); }, is_rejected_with("input is not valid JSON"));
  }
  EXPECT_EQ(parse_loose_json("{\"\t\": \"NaN\x1F\", \"b\": 1e-999}", "input"),
            (Json{{"\t", "NaN\x1F"}, {"b", 0.0}}));
  EXPECT_THAT([] { parse_json("\"\t\"", "input"); }, is_rejected_with("control character"));
  for (const char* text :
       {"-NaN", "nan", "NaNa", "{NaN: 1}", "[NaN NaN]", "-", "0100000000000000000001", "[1.5NaN]", "\"\\"}) {
    EXPECT_THAT([&] { parse_loose_json(text, "input"); }, is_rejected_with("not valid JSON")) << text;
  }
}

}  // namespace
}  // namespace shoal
