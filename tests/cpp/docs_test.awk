# Turns each block of C++ in Markdown files into a test that runs it.
BEGIN {
  print "#include <gtest/gtest.h>\n#include <refleet/refleet.h>\n#include <torch/torch.h>"
  print "struct Docs : testing::Test {"
  print "  void TearDown() override { std::filesystem::remove_all(\"state\"); }"
  print "  torch::nn::Linear net{8, 8}, model = net, block = net;"
  print "  at::Tensor x = torch::randn({4, 8}), y = x;"
  print "  std::function<at::Tensor(at::Tensor)> loss_fn = [this](at::Tensor in) { return net(in).sum(); };"
  print "  torch::optim::SGD optimizer{net->parameters(), 0.1};"
  print "};"
}
/^```$/ && inside { print "}"; inside = 0 }
inside && !/^#include/ { print }
/^```cpp$/ { inside = 1; printf "TEST_F(Docs, Block%d) {\n#line %d \"%s\"\n", ++count, FNR + 1, FILENAME }
