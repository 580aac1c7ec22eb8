// The `regard` command, run as a user would run it.
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstdio>
#include <regex>

namespace {

struct Outcome {
  int status = 0;
  std::string text;  // of both streams
};

Outcome run(const std::string& arguments, const std::string& environment = "") {
  // NOLINTNEXTLINE(bugprone-command-processor): the command line is this file's own
  std::FILE* pipe = popen((environment + " '" REGARD_COMMAND "' " + arguments + " 2>&1").c_str(), "r");
  Outcome outcome;
  for (int letter = std::fgetc(pipe); letter != EOF; letter = std::fgetc(pipe))
    outcome.text += static_cast<char>(letter);
  const int status = pclose(pipe);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  return outcome;
}

void expect(const std::string& arguments, int status, const char* pattern,
            const std::string& environment = "") {
  const Outcome outcome = run(arguments, environment);
  EXPECT_EQ(outcome.status, status) << arguments << '\n' << outcome.text;
  EXPECT_TRUE(std::regex_search(outcome.text, std::regex(pattern))) << arguments << '\n' << outcome.text;
}

double number_after(const std::string& text, const std::string& key) {
  return std::stod(text.substr(text.find('"' + key + "\": ") + key.size() + 4));
}

TEST(Cli, HelpsWithEveryCommand) {
  expect("--help", 0, R"(info[^]*explain[^]*check[^]*bench)");
  expect("--version", 0, R"(^\d+\.\d+\.\d+\n$)");
  for (const std::string command : {"info", "explain", "check", "bench"})
    expect(command + " --help", 0, "--json");
}

TEST(Cli, InfoListsEveryBackEnd) {
  expect("info", 0, R"(hopper[^]*reference +on cpu)");
  expect("info", 0, R"(NVIDIA GPUs: (sm_|none)[^]*AMD GPUs: (gfx|none))");
  expect("info --json", 0,
         R"(^\{"version": .*\{"name": "reference", "state": "able", "device": "cpu".*\}\n$)");
}

TEST(Cli, FailsWhereItsOutputIsLost) { EXPECT_EQ(run("info --json >/dev/full").status, 1); }

TEST(Cli, ExplainGivesVerdictsForBothPasses) {
  expect("explain --backend reference --causal --seq 9", 0,
         R"(9x9 causal[^]*forward: [^]*reference +chosen[^]*backward: )");
  expect("explain --backend reference --seq 1 --seq-kv 2147483647", 0, "reference +chosen");
  expect("explain --device cuda:99 --json", 0, R"("forward": \{"backend": null)");
  EXPECT_EQ(run("explain --page-size 16").text.find("backward"), std::string::npos);
}

TEST(Cli, DefaultsSuitTheBackEndThatTheEnvironmentNames) {
  expect("explain", 0, R"(^cpu .* 256x256[^]*reference +chosen)", "REGARD_BACKEND=reference");
}

TEST(Cli, CheckCountsWhatRan) {
  expect("check --backend reference --only 'hard/gaps.* d16 '", 0,
         R"(reference: 3 passed, 0 failed[^]*PASSED: 3 cases)");
  expect("check --backend reference --only 'second-gpu f16|hard/gaps f16 d16 ' --json", 0,
         R"("passed": true.*"not_run": \{"is about GPUs": 1\})");
  expect("check --large --list", 0, "large/dense-mask");
  EXPECT_NE(run("check --list --only sweep/1.. --seed 1").text, run("check --list --only sweep/1..").text);
}

TEST(Cli, CheckFailsWhereNothingRan) {
  expect("check --only second-gpu.f16 --backend reference", 1, "no case ran on reference[^]*FAILED");
  expect("check --only second-gpu.f16 --backend reference --json", 1,
         R"("passed": false.*"unchecked": \["reference"\])");
  if (!std::regex_search(run("info").text, std::regex("on (cuda|hip)")))
    expect("check --only second-gpu.f16", 1, "no case ran on any back end");
}

TEST(Cli, NamesABadInstructionSet) {
  if (!std::regex_search(run("info").text, std::regex("cpu +on cpu"))) GTEST_SKIP() << "cpu is not built";
  for (const char* arguments : {"check --quick", "check --quick --backend cpu"})
    expect(arguments, 2, "'cpu' cannot run here .*REGARD_CPU_ISA", "REGARD_CPU_ISA=sse");
  expect("bench --device cpu --seq 8", 1, "REGARD_CPU_ISA", "REGARD_CPU_ISA=sse");
}

TEST(Cli, BenchCountsOnlyVisiblePairs) {
  const Outcome outcome =
      run("bench --backend reference --batch 1 --heads 2 --seq 40 --dim 8 --causal --forward-only --json");
  ASSERT_EQ(outcome.status, 0) << outcome.text;
  const double operations =
      number_after(outcome.text, "tflops") * 1e12 * number_after(outcome.text, "seconds");
  EXPECT_NEAR(operations, 4 * 8 * 2 * (40 * 41 / 2.0), 10);
  expect("bench --device cpu --seq 33 --heads 4 --kv-heads 2 --bias 1hqk --sinks --dropout 0.1", 0,
         R"(forward .* TFLOP/s[^]*backward .* TFLOP/s)");
}

TEST(Cli, SaysWhatIsWrongWithItsArguments) {
  expect("", 2, "usage");
  expect("frobnicate", 2, "unknown command 'frobnicate'");
  expect("info --colour", 2, "unknown option '--colour'");
  expect("info extra", 2, "unexpected argument 'extra'");
  expect("bench --seq", 2, "--seq needs a value");
  expect("bench --seq 1x", 2, "--seq is '1x', but must be a whole number");
  expect("bench --dtype int8", 2, "one of: float32 float16 bfloat16");
  expect("bench --heads 6 --kv-heads 4", 2, "must divide");
  expect("bench --bias ss", 2, "must be bhqk");
  expect("bench --device cpu --dim 513", 2, "513");
  expect("explain --dropout 1.5", 2, "dropout_p");
  expect("explain --batch 2000000000 --heads 2000000000", 2,
         "q or out would have .* beyond any address space");
  expect("explain --seq 2000000000 --bias 11qk", 2, "the bias would have .* beyond any address space");
  expect("explain --seq 1 --seq-kv 2147483647 --page-size 1000", 2,
         "2147484000 slots with --page-size 1000, but .* at most 2147483647");
  expect("check --quick --only long-keys", 2, "too large for --quick");
  expect("check --only '('", 2, "not a regular expression");
  expect("check --only no-such-case", 2, "no case matches");
  expect("check --backend nothing", 2, "cannot run here; these can:.* reference");
  expect("bench --device cuda:99", 1, "regard: ");
}

}  // namespace
