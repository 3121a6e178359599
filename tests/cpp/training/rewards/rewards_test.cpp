#include "shoal/training/rewards/rewards.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <fstream>
#include <thread>

#include "shoal/core/shell.h"
#include "shoal/core/strings.h"
#include "support/scratch.h"

namespace shoal::rewards {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::is_rejected_with;

std::vector<double> score(const Reward& reward, const std::vector<std::string>& completions,
                          const Json& row = Json::object()) {
  std::vector<Sample> samples;
  samples.reserve(completions.size());
  for (const std::string& completion : completions) {
    samples.push_back({&row, completion, {7, 8}, concat("sample ", samples.size() + 1)});
  }
  return reward(samples);
}

auto stops_with(const std::string& sample, const std::string& cause) {
  return ::testing::ThrowsMessage<RewardError>(AllOf(HasSubstr(sample), HasSubstr(cause)));
}

RewardOptions script(const std::string& text, double timeout_seconds = 60) {
  return {.commands = {"sh -c " + shell_word(text)}, .timeout_seconds = timeout_seconds};
}

// Whether the process is gone or a zombie, now or within a generous time.
bool ends(double id) {
  for (int attempt = 0; attempt < 3000; ++attempt) {
    std::string status;
    std::getline(std::ifstream(concat("/proc/", static_cast<pid_t>(id), "/stat")), status);
    if (status.empty() || status.find(") Z ") != std::string::npos) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

// It answers the first sample with its own id, and the second with that of a child that ignores its input.
constexpr const char* kFamily = "sleep 600 & read -r a; echo $$; read -r a; echo $!; read -r a";

TEST(BuiltInRewards, ComparesTextWithoutTheSpaceAroundIt) {
  const Reward reward = make_reward({.exact_columns = {"answer"}});
  EXPECT_THAT(score(reward, {" Edith\n", "edith", "Edith.", ""}, {{"answer", "Edith "}}),
              ElementsAre(1, 0, 0, 0));
  EXPECT_THAT(score(reward, {"42", "42.0"}, {{"answer", 42}}), ElementsAre(1, 0));
}

TEST(BuiltInRewards, ComparesTheLastNumber) {
  const Reward reward = make_reward({.number_columns = {"answer"}});
  const auto check = [&](const Json& answer, const std::vector<std::string>& right,
                         const std::vector<std::string>& wrong) {
    EXPECT_THAT(score(reward, right, {{"answer", answer}}), Each(1)) << answer;
    EXPECT_THAT(score(reward, wrong, {{"answer", answer}}), Each(0)) << answer;
  };
  check(3, {"3", "1 + 2 = 3.", "\\boxed{3.00}", "10-3", "(4)-3", "so...3", "1,2,3", "03", "3eggs"},
        {"", "three", "3 or 4", "-3", "13", "30", "0.3", ".3", "3.1", "3e2"});
  check("So 2 boxes.\n#### -1,200", {"-1200", "x=\u22121,200.0", "-1.2e3"}, {"1200", "-1,2000", "2"});
  check(1e-7, {"0.0000001", "1E-7"}, {"0"});
  check("-0.0", {"0"}, {"none"});
  check(parse_json("123456789012345678901234567890", "test"), {"123456789012345678901234567890"},
        {"123456789012345678901234567891"});
}

TEST(BuiltInRewards, SearchesAsPythonDoesAndAddsUp) {
  const Reward reward = make_reward({.exact_columns = {"a"}, .patterns = {R"(^\d+$)", "(?is)(?P<x>b).c"}});
  EXPECT_THAT(score(reward, {"12", "13\n", "x\n13", "aB\nC\xF0\x9F"}, {{"a", "12"}}),
              ElementsAre(2, 1, 0, 1));
  const Reward runaway = make_reward({.patterns = {R"(^(\w+\s?)*\1$)"}});
  EXPECT_THAT([&] { score(runaway, {"", std::string(60, 'a') + "!"}); },
              stops_with("sample 2", "backtracks"));
}

TEST(Rewards, RefuseBadOptionsAndRowsBeforeTheRun) {
  EXPECT_THAT([] { make_reward({.patterns = {"(a"}}); }, is_rejected_with("is not valid"));
  EXPECT_THAT([] { make_reward({.commands = {" "}}); }, is_rejected_with("--reward is empty"));
  EXPECT_THAT([] { make_reward({.commands = {"sh 'a"}}); }, is_rejected_with("--reward has a quote"));
  EXPECT_THAT([] { make_reward({.commands = {"./absent.py"}}); },
              is_rejected_with("cannot run \"./absent.py\""));
  EXPECT_THAT([] { make_reward(script("cat", std::nan(""))); }, is_rejected_with("--reward-timeout"));
  EXPECT_EQ(::waitpid(-1, nullptr, WNOHANG), -1) << "a child is left";
  const RewardOptions options{.number_columns = {"a"}};
  EXPECT_THAT([&] { check_row(options, {{"b", 1}}); }, is_rejected_with("this one has \"b\""));
  EXPECT_THAT([&] { check_row(options, {{"a", "3,5"}}); }, is_rejected_with("not \"3,5\""));
  EXPECT_THAT([&] { check_row(options, {{"a", {1, 2}}}); }, is_rejected_with("text or a number"));
}

TEST(Rewards, RefuseASumThatOverflows) {
  const std::string command = script("read -r a; echo 1e308; read -r a").commands.front();
  EXPECT_THAT([&] { score(make_reward({.commands = {command, command}}), {"a"}); },
              stops_with("sample 1", "add up to inf"));
}

TEST(RewardProgram, StartsOnceAndGetsSamplesAsData) {
  const testing::ScratchFolder folder;
  const fs::path log = folder.path() / "my log";
  const std::string hostile = concat("'\"$(touch ", (folder.path() / "ran").string(), ")\n\u2028");
  const fs::path file = folder.write("score.sh", R"(n=0
    while read -r line; do printf '%s\n' "$line" >> "$1"; n=$((n + 1)); printf ' +%s.5e0\r\n' $n; done
    echo "ended $2 $RANK" >> "$1")");
  ::setenv("RANK", "0", 1);
  {
    const Reward reward = make_reward({.commands = {concat("sh ", file, " ", log, R"( "$HOME\n*")")}});
    EXPECT_THAT(score(reward, {hostile, "\xF0\x9F"}, {{"completion", "old"}, {"a", {1}}}),
                ElementsAre(1.5, 2.5));
    EXPECT_THAT(score(reward, {""}), ElementsAre(3.5));
  }
  ::unsetenv("RANK");
  const std::string lines = read_file(log);
  EXPECT_EQ(Json::parse(lines.substr(0, lines.find('\n'))),
            Json({{"completion", hostile}, {"a", {1}}, {"completion_ids", {7, 8}}}));
  EXPECT_THAT(lines, AllOf(HasSubstr(R"(\u2028)"), HasSubstr(R"("\ufffd")"), HasSubstr("\nended $HOME")));
  EXPECT_THAT(lines, ::testing::EndsWith("* \n"));
  EXPECT_FALSE(fs::exists(folder.path() / "ran"));
}

TEST(RewardProgram, NeedsNoFlushInPythonAndSurvivesFullPipes) {
  // Both the samples and the answers are many times the size of a pipe.
  const Reward reward = make_reward(
      {.commands = {
           R"(python3 -c "import sys; [print(str(int(len(line) > 500)).rjust(1000)) for line in sys.stdin]")"}});
  std::vector<std::string> completions(300, std::string(1000, 'a'));
  completions.back().resize(200'000, 'b');
  EXPECT_THAT(score(reward, completions), AllOf(::testing::SizeIs(300), Each(1)));
  EXPECT_THAT(score(reward, {"a"}), ElementsAre(0));
}

TEST(RewardProgram, StopsWithTheCauseAndTheSample) {
  const std::string first = "read -r a; echo 1; read -r a; ";
  for (const auto& each : std::vector<std::pair<std::string, std::string>>{
           {"exit 3", "exited with code 3"},
           {"sleep 600 & exit 0", "exited with code 0"},
           {"kill -s KILL $$", "killed by signal 9"},
           {"echo nan; read -r a", R"(wrote "nan", which is not a finite number)"},
           {"echo 1e999; read -r a", R"(wrote "1e999")"},
           {"echo; read -r a", R"(wrote "")"},
           {"echo 1 2; read -r a", R"(wrote "1 2")"},
           {R"(printf '\377\033\n'; read -r a)", R"(\u001b)"},
           {"cat /dev/zero", "a line of over 4096 bytes"},
           {R"(printf '1\n2\n'; read -r a)", "more lines than it had read"}}) {
    const Reward reward = make_reward(script(first + each.first));
    EXPECT_THAT([&] { score(reward, {"a", "b"}); }, stops_with("sample 2: ", each.second)) << each.first;
  }
  // These never read, so the pipe to them fills up, and would have no reader.
  const std::vector<std::string> large = {std::string(200'000, 'a')};
  EXPECT_THAT([&] { score(make_reward(script("exit 1")), large); }, stops_with("sample 1", "code 1"));
  EXPECT_THAT([&] { score(make_reward(script("yes 1")), large); }, stops_with("sample 1", "more lines"));
  EXPECT_THAT([&] { score(make_reward(script("sleep 600", 0.1)), large); },
              stops_with("sample 1", "no answer in 0.1 seconds"));
}

TEST(RewardProgram, IsNotAwaitedOnceTheRunIsStopped) {
  const Reward reward = make_reward(script("sleep 600"), [] { return true; });
  EXPECT_THAT([&] { score(reward, {"a"}); }, stops_with("sample 1", "the run was stopped"));
}

TEST(RewardProgram, EndsWithItsChildren) {
  const std::vector<double> ids = score(make_reward(script(kFamily)), {"a", "b"});
  EXPECT_TRUE(ends(ids[0]) && ends(ids[1]));
  EXPECT_EQ(::waitpid(-1, nullptr, WNOHANG), -1) << "a child is left";
}

TEST(RewardProgram, SurvivesCtrlCAndEndsWithARunThatIsKilled) {
  const testing::ScratchFolder folder;
  const pid_t run = ::fork();
  if (run == 0) {
    try {
      ::setpgid(0, 0);
      std::signal(SIGINT, [](int) {});
      const Reward reward = make_reward(script(concat(kFamily, "; sleep 600")));
      const double program = score(reward, {"a"}).front();
      ::kill(0, SIGINT);  // A terminal signals the whole group.
      folder.write("ids", Json({program, score(reward, {"b"}).front()}).dump());
      std::raise(SIGKILL);
    } catch (const std::exception&) {
      ::_exit(1);
    }
  }
  int status = 0;
  ::waitpid(run, &status, 0);
  ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  for (const double id : read_json_file(folder.path() / "ids")) EXPECT_TRUE(ends(id));
}

}  // namespace
}  // namespace shoal::rewards
