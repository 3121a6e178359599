#include "shoal/io/data/row_file.h"

#include "support/scratch.h"

namespace shoal::data {
namespace {

using namespace std::string_literals;
using ::testing::EndsWith;
using testing::is_rejected_with;

template <typename Unit>
std::string stored(const std::basic_string<Unit>& text, bool big_endian) {
  std::string bytes;
  for (const Unit unit : text) {
    for (size_t at = 0; at < sizeof(Unit); ++at) {
      bytes += static_cast<char>(unit >> 8 * (big_endian ? sizeof(Unit) - 1 - at : at));
    }
  }
  return bytes;
}

class RowFileTest : public ::testing::Test {
 protected:
  Json read_all(std::string_view contents, const std::string& name = "rows.jsonl") const {
    const RowFile file(folder.write(name, contents));
    Json rows = Json::array();
    for (int64_t row = 0; row < file.size(); ++row) {
      file.with_row(row, [&](const Json& json) { rows.push_back(json); });
    }
    return rows;
  }

  testing::ScratchFolder folder;
};

TEST_F(RowFileTest, ReadsEveryLayout) {
  const std::string a = R"({"a": "}\"{\\"})";
  const std::string b = R"({"b": [{"c": "]"}]})";
  const Json expected = Json::parse(concat("[", a, ",", b, "]"));
  const std::string mark = "\xEF\xBB\xBF";
  for (const std::string& contents :
       {concat(a, "\n", b), concat("\n \t\n", a, "\r\n\r\n", b, "\r\n"), concat(a, "\r", b, "\r"),
        concat(mark, a, "\n", mark, b, "\n"), expected.dump(), expected.dump(2),
        concat(expected[0].dump(2), "\n", expected[1].dump(2))}) {
    EXPECT_EQ(read_all(contents), expected) << contents;
  }
}

TEST_F(RowFileTest, ReadsMarkedEncodingsWhoseBytesLookLikeQuotesAndLineBreaks) {
  const std::u16string narrow = u"\uFEFF{\"a\": \"\u00E9\u0A22\u220A\U0001F41F\"}\r\n{\"b\": 1}\r\n";
  const std::u32string wide = U"\uFEFF{\"a\": \"\u00E9\u0A22\u220A\U0001F41F\"}\r\n{\"b\": 1}\r\n";
  const Json expected = Json::parse("[{\"a\": \"\u00E9\u0A22\u220A\U0001F41F\"}, {\"b\": 1}]");
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(read_all(stored(narrow, big_endian)), expected);
    EXPECT_EQ(read_all(stored(wide, big_endian)), expected);
    EXPECT_THAT([&] { read_all(stored(narrow.substr(1), big_endian)); }, is_rejected_with("byte-order mark"));
    EXPECT_THAT([&] { read_all(stored(narrow, big_endian) + " "); },
                is_rejected_with("line 3: the text is not UTF-16"));
  }
}

TEST_F(RowFileTest, ReadsWhatPythonsReadersTake) {
  EXPECT_EQ(read_all("{\"a\": \"x\ty\x01\", \"b\": [NaN, -Infinity]}\n").dump(),
            R"([{"a":"x\ty\u0001","b":[NaN,-Infinity]}])");
  EXPECT_EQ(read_all("[{\"a\": \"x\ty\r\nz\"},\n{\"b\": Infinity}]").dump(),
            R"([{"a":"x\ty\r\nz"},{"b":Infinity}])");
}

TEST_F(RowFileTest, ReadsRowsLongerThanItsBuffer) {
  const Json expected = {{{"ab", std::string(700'001, '"')}}, {{"b", 2}}};
  EXPECT_TRUE(read_all(concat(expected[0], "\n", expected[1])) == expected);
}

TEST_F(RowFileTest, LocatesRows) {
  EXPECT_THAT(RowFile(folder.write("a.jsonl", "{}\r\n\r\n{}\n")).location(1), EndsWith("a.jsonl\" line 3"));
  EXPECT_THAT(RowFile(folder.write("a.json", "[{}, {}, {}]")).location(2), EndsWith("line 1, row 3"));
}

TEST_F(RowFileTest, NamesTheLineOfBrokenJson) {
  for (const auto& each : std::vector<std::pair<std::string, std::string>>{
           {"{}\n{'a': 1}\n{}", "rows.jsonl\" line 2: the row is not valid JSON"},
           {"{}\n{\"a\": \"caf\xE9\"}", "rows.jsonl\" line 2: the text is not UTF-8; save"},
           {"{}\n{\"a\": nan}", "line 2: the row is not valid JSON: parse error at the row's line 1"},
           {"[{},\n{\"a\": \"one},\n{}]", "line 2: a string is still open"},
           {"{}\n{\"a\": 1\n{}\n{}", "line 2: the row that starts here has no closing brace"},
           {"{}\n{\"a\": \"one\ntwo\"}", "line 2: a string is still open"},
           {"{}\n\n\"text\"", "line 3: expected a row"},
           {"```json\n{}\n```", "remove the Markdown fence"},
           {"{}\n// Old rows\n{}", "JSON has no comments"},
           {"[[1, 2]]", "line 1: expected a row"},
           {"[{},\n{}", "ends before the ]"},
           {"", "has no rows"},
           {"[]\n", "has no rows"}}) {
    EXPECT_THAT([&] { read_all(each.first); }, is_rejected_with(each.second));
  }
}

TEST_F(RowFileTest, SaysHowToConvertOtherFiles) {
  EXPECT_THAT([&] { read_all("PAR1\0\0"s, "train-0"); }, is_rejected_with("Dataset.from_parquet('"));
  EXPECT_THAT([&] { read_all("prompt,completion\na,b\n", "a.CSV"); }, is_rejected_with("from_csv('"));
  EXPECT_THAT([&] { read_all("\x1F\x8B\x08", "a.jsonl.gz"); }, is_rejected_with("gzip -dc"));
  EXPECT_THAT([&] { read_all("\x1F\x8B\x08", "data.jsonl"); }, is_rejected_with("> converted.jsonl"));
  EXPECT_THAT([&] { read_all("version https://git-lfs.github.com/spec/v1\n"); }, is_rejected_with("git lfs"));
  EXPECT_EQ(read_all("{}\n", "really-json.txt").size(), 1);
}

}  // namespace
}  // namespace shoal::data
