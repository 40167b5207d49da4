// Starts failing_rank.cpp as launchers would, and looks at how each job ends.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <cstdio>
#include <string>

namespace refleet::tests {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// What coreutils' timeout returns for a command that it had to end.
constexpr int kHung = 124;

struct Ending {
  int status = 0;
  std::string output;
};

Ending run(const std::string& variables, const std::string& launcher, const std::string& fault) {
  const std::string command =
      variables + " timeout -k 5 60 " + launcher + " '" FAILING_RANK "' " + fault + " 2>&1";
  Ending ending;
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  for (int letter = std::fgetc(pipe); letter != EOF; letter = std::fgetc(pipe)) {
    ending.output += static_cast<char>(letter);
  }
  const int status = pclose(pipe);
  ending.status = WIFEXITED(status) ? WEXITSTATUS(status) : kHung;
  return ending;
}

std::string failure(const Ending& ending) {
  EXPECT_NE(ending.status, 0) << ending.output;
  EXPECT_NE(ending.status, kHung) << ending.output;
  return ending.output;
}

std::string failed_job(const std::string& fault, const std::string& timeout = "3") {
  return failure(run("REFLEET_TIMEOUT=" + timeout, LAUNCHER " -n 2", fault));
}

TEST(DeadRank, OneThatNeverArrivesEndsTheJob) {
  EXPECT_THAT(failed_job("never_arrives", "0.5"), HasSubstr("0.5 s while joining the job"));
}

TEST(DeadRank, OneThatStopsFailsThisCollectiveAndTheNext) {
  EXPECT_THAT(failed_job("stops"),
              AllOf(HasSubstr("started without rank 1"),
                    HasSubstr("all_reduce failed on rank 0 of 2: a rank has died or is stuck"),
                    HasSubstr("broadcast failed"), HasSubstr("timed out after 3 s")));
}

TEST(DeadRank, OneThatIsKilledEndsTheJob) {
  EXPECT_THAT(failed_job("is_killed", "600"), HasSubstr("joined 2"));
}

TEST(DeadRank, OneThatLeavesEarlyEndsTheJob) {
  EXPECT_THAT(failed_job("leaves_early"), HasSubstr("a rank has died or is stuck"));
}

TEST(DeadRank, ExitWaitsNoLongerThanTheTimeout) {
  EXPECT_THAT(failed_job("stops_at_the_end"), HasSubstr("did not end in step"));
}

TEST(DeadRank, AFailingRankLeavesItsPendingCollective) {
  EXPECT_THAT(failed_job("stops_while_rank_0_fails", "600"), HasSubstr("started without rank 1"));
}

TEST(Launchers, RanksThatCannotReachEachOtherAreRefused) {
  const auto refusal = [](const std::string& variables) { return failure(run(variables, "", "")); };
  EXPECT_THAT(refusal("SLURM_PROCID=0 SLURM_NTASKS=2"), HasSubstr("srun --mpi=pmi2"));
  EXPECT_THAT(refusal("RANK=0 WORLD_SIZE=2"), HasSubstr("only Python jobs"));
  EXPECT_THAT(refusal("WORLD_SIZE=two"), HasSubstr("WORLD_SIZE must be a whole number"));
  EXPECT_THAT(failure(run("", LAUNCHER " -n 1 env -u PMI_SIZE OMPI_COMM_WORLD_SIZE=2", "")),
              HasSubstr("does not suit this MPI library"));
}

TEST(Launchers, ABatchScriptIsAlone) {
  const Ending ending = run("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=2", "", "");
  EXPECT_EQ(ending.status, 0);
  EXPECT_THAT(ending.output, HasSubstr("joined 1"));
}

}  // namespace
}  // namespace refleet::tests
