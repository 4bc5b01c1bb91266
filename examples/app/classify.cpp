#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <vector>

int main() {
  std::vector<float> pixels(3 * 224 * 224);
  std::ifstream file("image.raw", std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(pixels.data()), pixels.size() * sizeof(float))) return 1;

  executorch::extension::Module module("model.pte");
  auto result = module.forward(executorch::extension::from_blob(pixels.data(), {1, 3, 224, 224}));
  if (!result.ok()) return 2;

  auto scores = result->at(0).toTensor();
  const float* first = scores.const_data_ptr<float>();
  std::printf("class %td\n", std::max_element(first, first + scores.numel()) - first);
}
