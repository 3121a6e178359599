#include "shoal/core/rank_environment.h"
#include "shoal/core/shell.h"
#include "shoal/frontends/launch/binding.h"
#include "shoal/frontends/launch/routes.h"
#include "support/scratch.h"

namespace shoal::launch {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using testing::is_rejected_with;
using ::testing::IsSupersetOf;
using ::testing::Key;
using ::testing::Not;
using ::testing::Pair;
using testing::ScratchFolder;
using Hosts = std::vector<Host>;
using Words = std::vector<std::string>;

// Sets variables while it lives.
class WithVariables {
 public:
  explicit WithVariables(Variables variables) : variables_(std::move(variables)) {
    set_own_variables(variables_);
  }
  ~WithVariables() {
    for (const auto& [name, value] : variables_) ::unsetenv(name.c_str());
  }

 private:
  Variables variables_;
};

Hosts hosts_in(std::string_view text) { return read_hostfile(ScratchFolder().write("hosts", text)); }

TEST(Hostfile, IsReadAsEditorsSaveIt) {
  std::string wide = "\xFF\xFE";
  for (const char letter : std::string("b slots=2\r\nme@a.lan slots=1\r\n")) wide += {letter, '\0'};
  for (const std::string& text :
       Words{"b slots=2\nme@a.lan slots=1", "b slots=2\rme@a.lan slots=1\r", wide,
             "\xEF\xBB\xBF# GPUs\r\n\r\n  b\tslots = 2 # new\r\nme@a.lan slots=1 max_slots=9\r\n"}) {
    EXPECT_EQ(hosts_in(text), (Hosts{{"b", {0, 1}}, {"me@a.lan", {0}}})) << text;
  }
}

TEST(Hostfile, NamesTheLineThatIsWrong) {
  for (const char* line :
       {"b", "b 2", "b slots=", "b slots=2.5", "b slots=-1", "b slots=0", "b slots=9999", "slots=2",
        "b slots=1 slots=2", "b slots=1 port=22", "b,c slots=1", "-v slots=1", "A slots=1"}) {
    EXPECT_THAT([&] { hosts_in(concat("a slots=1\n\n", line)); }, is_rejected_with("line 3")) << line;
  }
  EXPECT_THAT([] { hosts_in("# none\n"); }, is_rejected_with("names no host"));
}

Hosts selected(const Selection& selection) {
  return select_hosts({{"a", {0, 1}}, {"b", {0, 1, 2}}, {"c", {0}}}, selection);
}

TEST(Selection, KeepsTheFilesOrder) {
  EXPECT_EQ(selected({.include = "b:2,0@a"}), (Hosts{{"a", {0, 1}}, {"b", {0, 2}}}));
  EXPECT_EQ(selected({.exclude = "a@b:1@c:0"}), (Hosts{{"b", {0, 2}}}));
  EXPECT_EQ(selected({.num_nodes = 2, .num_gpus = 1}), (Hosts{{"a", {0}}, {"b", {0}}}));
}

TEST(Selection, RefusesWhatCannotBeMet) {
  const std::pair<Selection, const char*> cases[] = {{{.include = "a,b"}, "join several with @"},
                                                     {{.include = "a:2"}, "slot \"2\" of a"},
                                                     {{.exclude = "b:0-1"}, "slot \"0-1\""},
                                                     {{.exclude = "a@b@c"}, "leaves no slot"},
                                                     {{.include = "a", .exclude = "b"}, "and --exclude"},
                                                     {{.include = "a", .num_gpus = 1}, "with --num_gpus"},
                                                     {{.num_nodes = 4}, "number of hosts is 3"}};
  for (const auto& refused : cases) {
    EXPECT_THAT([&] { selected(refused.first); }, is_rejected_with(refused.second));
  }
}

TEST(EnvironmentFiles, TheWorkingFolderWins) {
  const ScratchFolder home;
  const ScratchFolder work;
  home.write(".deepspeed_env", "A=home\nB=x=y#z # note\n");
  work.write(
      ".deepspeed_env",
      "\xEF\xBB\xBF# note\r\nexport A = \"$A 2\" # note\r\nPATH=/opt:${PATH}:$NONE$\r\nC='$A'\r\nD=\r\n");
  const Variables own = {{"HOME", home.path()}, {"PATH", "/bin"}};
  EXPECT_EQ(read_environment_files(environment_files(own, work.path()), own),
            (Variables{{"A", "home 2"}, {"B", "x=y#z"}, {"C", "$A"}, {"D", ""}, {"PATH", "/opt:/bin:$"}}));
  EXPECT_EQ(environment_files(own, home.path()).size(), 1);

  const Variables renamed = {{"DS_ENV_FILE", "mine"}};
  EXPECT_THAT([&] { environment_files(renamed, work.path()); }, is_rejected_with("DS_ENV_FILE is \"mine\""));
  for (const char* line : {"A", "=1", "1A=1", "A B=1", "A=\"open", "A='x'y"}) {
    work.write("mine", concat("\n", line));
    EXPECT_THAT([&] { read_environment_files(environment_files(renamed, work.path()), {}); },
                is_rejected_with("mine\" line 2"))
        << line;
  }
}

TEST(ForwardedVariables, AreThoseOfTheLibraries) {
  EXPECT_EQ(forwarded_variables({{"NCCL_DEBUG", "1"}, {"PYTHONPATH", "/lib"}, {"HOME", "/me"}}, "/work"),
            (Variables{{"NCCL_DEBUG", "1"}, {"PYTHONPATH", "/work:/lib"}}));
}

Cpus cpus(std::string_view list) { return parse_core_list(list); }

// Two sockets of 64 cores. As on Linux, the sibling of CPU n is n + 128.
Machine server(std::string_view allowed = "0-255", std::optional<double> quota = std::nullopt) {
  const WithVariables synthetic(
      Variables{{"HWLOC_SYNTHETIC", "pack:2 [numa] l3:8 core:8 pu:2(indexes=2*128:1*2)"}});
  return {read_machine(cpus(allowed)).cores, quota};
}

auto is_placed(std::string_view list, std::optional<int> node, int threads) {
  return ::testing::FieldsAre(cpus(list), node, threads);
}

TEST(Binding, GivesWholeCoresAndTheirNode) {
  EXPECT_EQ(count_nodes(server()), 2);
  EXPECT_THAT(place_ranks(server(), 1), ElementsAre(is_placed("0-255", std::nullopt, 128)));
  EXPECT_THAT(place_ranks(server(), 2),
              ElementsAre(is_placed("0-63,128-191", 0, 64), is_placed("64-127,192-255", 1, 64)));
  EXPECT_THAT(place_ranks(server(), 3),
              ElementsAre(is_placed("0-41,128-169", 0, 42), is_placed("42-84,170-212", std::nullopt, 42),
                          is_placed("85-127,213-255", 1, 42)));
}

TEST(Binding, SharesOutEveryCpuOnceForAnyRankCount) {
  const Machine machine = server();
  for (int ranks = 1; ranks <= 256; ++ranks) {
    std::multiset<int> given;
    for (const Placement& placement : place_ranks(machine, ranks)) {
      given.insert(placement.cpus.begin(), placement.cpus.end());
      ASSERT_EQ(placement.threads, std::max(1, 128 / ranks));
      ASSERT_GE(placement.cpus.size(), placement.threads);
      ASSERT_TRUE(placement.node || ranks % 2 == 1) << ranks;
      for (const int cpu : placement.cpus) ASSERT_TRUE(ranks > 128 || placement.cpus.contains(cpu ^ 128));
    }
    ASSERT_THAT(given, ::testing::ElementsAreArray(cpus("0-255"))) << ranks;
  }
}

TEST(Binding, LetsRanksFloatIfTheyOutnumberTheCpus) {
  EXPECT_THAT(place_ranks(server("70,198"), 2), ElementsAre(is_placed("70", 1, 1), is_placed("198", 1, 1)));
  EXPECT_THAT(place_ranks(server("70,198"), 3), ::testing::Each(is_placed("70,198", 1, 1)));
}

TEST(Binding, StaysInsideTheInheritedSetAndTheList) {
  const Machine machine = server("60-67,188");
  EXPECT_THAT(place_ranks(machine, 2), ElementsAre(is_placed("60-63,188", 0, 4), is_placed("64-67", 1, 4)));
  EXPECT_THAT(place_ranks(restricted_to(cpus("66, 60-62"), machine), 2),
              ElementsAre(is_placed("60-61", 0, 2), is_placed("62,66", std::nullopt, 2)));
  EXPECT_THAT([&] { restricted_to(cpus("59-61"), machine); }, is_rejected_with("CPU 59"));
  for (const char* list : {"", "1,", "3-1", "1-2-3", "-1", "a", "0-99999", "0-3,2"}) {
    EXPECT_THAT([&] { cpus(list); }, is_rejected_with("--bind_core_list has")) << list;
  }
}

TEST(Binding, AQuotaCutsThreadsButLeavesRoomForOtherJobs) {
  EXPECT_THAT(place_ranks(server("0-255", 7.5), 2),
              ElementsAre(is_placed("0-63,128-191", 0, 3), is_placed("64-127,192-255", 1, 3)));
  EXPECT_EQ(place_ranks(server("0-255", 0.5), 2)[0].threads, 1);
}

Job script_job() {
  return {.name = "j",
          .hosts = {{"a", {0}}, {"b", {1, 3}}},
          .program = {"python", "-u", "t.py"},
          .arguments = {"--x_y", "é z"},
          .pass_local_rank = true,
          .master_address = "a",
          .master_port = 7,
          .link_timeout = 60};
}

TEST(RankCommands, AreWhatDeepSpeedScriptsExpect) {
  const Command last = rank_commands(decode_job(encode(script_job())), 1, {}, std::nullopt).at(1);
  EXPECT_EQ(last.name, "rank 2 on b");
  EXPECT_EQ(last.arguments, (Words{"python", "-u", "t.py", "--local_rank=1", "--x_y", "é z"}));
  const Variables expected = {{"RANK", "2"},
                              {"WORLD_SIZE", "3"},
                              {"LOCAL_RANK", "1"},
                              {"LOCAL_SIZE", "2"},
                              {"LOCAL_WORLD_SIZE", "2"},
                              {"CROSS_RANK", "1"},
                              {"CROSS_SIZE", "2"},
                              {"MASTER_ADDR", "a"},
                              {"MASTER_PORT", "7"},
                              {"SHOAL_JOB", "j"},
                              {"CUDA_VISIBLE_DEVICES", "1,3"}};
  EXPECT_EQ(last.variables, expected);
  EXPECT_FALSE(last.placement);
}

TEST(RankCommands, RespectWhatTheEnvironmentHasDecided) {
  Job job = script_job();
  const auto variables = [&](const Variables& own) {
    return rank_commands(job, 1, own, server())[0].variables;
  };
  const std::string cuda = "CUDA_VISIBLE_DEVICES";
  EXPECT_THAT(variables({{cuda, "6,4,5"}}),
              IsSupersetOf(Variables{{cuda, "6,4"}, {"OMP_NUM_THREADS", "64"}}));
  EXPECT_THAT([&] { variables({{cuda, "6"}}); }, is_rejected_with("b is to run 2 ranks"));
  EXPECT_THAT(variables({{cuda, ""}}), Not(Contains(Key(cuda))));
  EXPECT_THAT(variables({{"OMP_NUM_THREADS", "3"}}), Not(Contains(Key("OMP_NUM_THREADS"))));
  job.slots_are_devices = true;
  EXPECT_THAT(variables({{cuda, "6"}}), Contains(Pair(cuda, "1,3")));
  job.accelerator = "cpu";
  EXPECT_THAT(variables({}), Not(Contains(Key(cuda))));
  job.accelerator = "xpu";
  job.is_native = true;
  EXPECT_THAT(variables({}), Contains(Pair("ZE_AFFINITY_MASK", "1,3")));
}

TEST(Routes, FollowTheFlagsAndTheProgram) {
  Job job = script_job();
  const auto refuses = [&](const LaunchOptions& options, const std::string& text) {
    EXPECT_THAT([&] { choose_route(options, job, true); }, is_rejected_with(text));
  };
  EXPECT_EQ(choose_route({}, job, true), Route::Ssh);
  EXPECT_EQ(choose_route({.launcher = "SLURM"}, job, true), Route::Slurm);
  EXPECT_EQ(choose_route({.no_ssh = true, .node_rank = 1}, job, false), Route::ThisHost);
  refuses({.launcher = "mvapich"}, "--launcher mvapich is not supported");
  refuses({.no_ssh = true}, "needs --node_rank");
  refuses({.node_rank = 0}, "needs --no_ssh");
  refuses({.no_ssh = true, .node_rank = 2}, "--node_rank is 2");

  job.is_native = true;
  EXPECT_EQ(choose_route({}, job, true), Route::OpenMpi);
  refuses({.launcher = "pdsh"}, "use --launcher openmpi");
  refuses({.no_ssh = true, .node_rank = 0}, "use --launcher openmpi");

  job.accelerator = "cuda";
  EXPECT_EQ(choose_route({}, job, true), Route::Ssh);

  job.hosts.pop_back();
  EXPECT_EQ(choose_route({}, job, true), Route::ThisHost);
  EXPECT_EQ(choose_route({}, job, false), Route::Ssh);
  EXPECT_EQ(choose_route({.force_multi = true}, job, true), Route::Ssh);
}

TEST(Routes, BuildTheirCommandLines) {
  Job job = script_job();
  job.is_native = true;
  const auto commands = [&](Route route, const LaunchOptions& options) {
    return remote_commands(route, job, options, "/my bin/shoal", {{"OMPI_MCA_plm_rsh_no_tree_spawn", "0"}});
  };
  const Words ssh = commands(Route::Ssh, {.launcher_args = "-i 'my key'", .ssh_port = 99}).at(1).arguments;
  EXPECT_THAT(shell_line(ssh), ::testing::StartsWith("ssh -i 'my key' -T -p 99 -o BatchMode=yes"));
  EXPECT_THAT(Words(ssh.end() - 2, ssh.end()),
              ElementsAre("b", "exec '/my bin/shoal' launch --agent --node_rank 1"));

  const Command mpirun = commands(Route::OpenMpi, {.launcher_args = "--mca x y", .ssh_port = 99}).at(0);
  EXPECT_EQ(shell_line(mpirun.arguments),
            "mpirun -n 3 --host a,b,b --map-by seq --bind-to none --allow-run-as-root -x SHOAL_AGENT_JOB "
            "--mca x y '/my bin/shoal' launch --agent");
  EXPECT_THAT(mpirun.variables.at("OMPI_MCA_plm_rsh_args"), ::testing::StartsWith("-p 99 "));
  EXPECT_FALSE(mpirun.variables.contains("OMPI_MCA_plm_rsh_no_tree_spawn"));

  EXPECT_EQ(shell_line(commands(Route::Slurm, {}).at(0).arguments),
            "srun --ntasks=3 --nodelist=a,b,b --distribution=arbitrary --cpu-bind=none --kill-on-bad-exit=1 "
            "--export=ALL --mpi=pmix '/my bin/shoal' launch --agent");
}

TEST(ShellWords, SurviveQuoting) {
  const Words words = {"a b", "", "it's", "\"", "$x\\", "-n", "c++", "a\nb", "\u00e9"};
  EXPECT_EQ(shell_words(shell_line(words), "--flag"), words);
  // Only a real shell can read a control character back, since it comes from printf.
  EXPECT_EQ(shell_line({"a\033"}), R"sh('a'"$(printf '\33')"'')sh");
  EXPECT_EQ(shell_words(R"(  a\ b "c 'd'"e )", "--flag"), (Words{"a b", "c 'd'e"}));
  EXPECT_EQ(shell_words("\"a\\n\\$\" \\\n b\\n", "--flag"), (Words{"a\\n$", "bn"}));
  EXPECT_THAT([] { shell_words("a 'b", "--flag"); }, is_rejected_with("never closed"));
}

std::string place_given(const Variables& variables) {
  const WithVariables set(variables);
  const std::optional<RankInfo> info = rank_from_environment();
  if (!info) return "alone";
  return concat(info->rank, "/", info->world_size, " ", info->local_rank, "/", info->local_size, " ",
                job_from_environment());
}

TEST(RankEnvironment, ComesFromTheInnermostLauncher) {
  Variables variables = {{"SLURM_PROCID", "9"}, {"SLURM_NTASKS", "11"}, {"SLURM_LOCALID", "1"},
                         {"SLURM_NODEID", "2"}, {"SLURM_JOB_ID", "70"}, {"MASTER_ADDR", "a"},
                         {"MASTER_PORT", "1"}};
  EXPECT_EQ(place_given(variables), "alone");  // A batch script.
  variables.insert(
      {{"SLURM_STEP_NUM_TASKS", "11"}, {"SLURM_STEP_TASKS_PER_NODE", "4(x2),3"}, {"SLURM_STEP_ID", "5"}});
  EXPECT_EQ(place_given(variables), "9/11 1/3 70:5");
  variables["SLURM_NODEID"] = "1";
  EXPECT_EQ(place_given(variables), "9/11 1/4 70:5");
  variables["SLURM_NODEID"] = "3";
  EXPECT_THAT([&] { place_given(variables); }, is_rejected_with("has no count"));

  variables.insert({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}, {"PMIX_NAMESPACE", "n"}});
  EXPECT_EQ(place_given(variables), "alone");
  variables["OMPI_COMM_WORLD_SIZE"] = "6";
  variables["OMPI_COMM_WORLD_LOCAL_SIZE"] = "2";
  EXPECT_EQ(place_given(variables), "0/6 0/2 n");

  variables.insert({{"RANK", "3"}, {"WORLD_SIZE", "4"}, {"LOCAL_RANK", "1"}, {"LOCAL_SIZE", "2"}});
  EXPECT_EQ(place_given(variables), "3/4 1/2 a:1");
}

TEST(RankEnvironment, KnowsOtherMpiLaunchers) {
  EXPECT_EQ(place_given({{"PMI_RANK", "3"},
                         {"PMI_SIZE", "4"},
                         {"MPI_LOCALRANKID", "1"},
                         {"MPI_LOCALNRANKS", "2"},
                         {"SHOAL_JOB", "j"}}),
            "3/4 1/2 j");
  EXPECT_EQ(place_given({{"MV2_COMM_WORLD_RANK", "4"},
                         {"MV2_COMM_WORLD_SIZE", "6"},
                         {"MV2_COMM_WORLD_LOCAL_RANK", "1"},
                         {"MV2_COMM_WORLD_LOCAL_SIZE", "3"},
                         {"SHOAL_JOB", "j"}}),
            "4/6 1/3 j");
  EXPECT_EQ(place_given({{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}), "alone");
  EXPECT_EQ(place_given({{"PMI_RANK", "0"}, {"PMI_SIZE", "4"}, {"SLURM_PTY_PORT", "5"}}), "alone");
}

TEST(RankEnvironment, TakesMissingLocalNumbersFromAnOuterLauncher) {
  Variables variables = {{"SLURM_PROCID", "3"},  {"SLURM_STEP_NUM_TASKS", "4"},
                         {"SLURM_LOCALID", "1"}, {"SLURM_STEP_TASKS_PER_NODE", "2(x2)"},
                         {"PMI_RANK", "3"},      {"PMI_SIZE", "4"},
                         {"SHOAL_JOB", "j"}};
  EXPECT_EQ(place_given(variables), "3/4 1/2 j");
  variables.insert({{"RANK", "3"}, {"WORLD_SIZE", "4"}});
  EXPECT_EQ(place_given(variables), "3/4 1/2 j");
  variables["WORLD_SIZE"] = "8";
  const WithVariables set(variables);
  EXPECT_FALSE(rank_from_environment()->knows_host);
}

}  // namespace
}  // namespace shoal::launch
