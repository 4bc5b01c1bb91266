// Runs a .pte on raw input files and writes raw output files. It uses ExecuTorch's runtime alone:
// a model that was lowered with etnpu needs nothing of etnpu to run.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

namespace et = executorch::runtime;
namespace fs = std::filesystem;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using Bytes = std::vector<uint8_t>;
using Flags = std::map<std::string, std::string>;
using Shape = std::vector<executorch::aten::SizesType>;
using Words = std::vector<std::string>;

constexpr char kUsage[] = R"(Usage: qnn_executor_runner [--flag VALUE]...

  --model_path FILE               the program (model.pte)
  --input_list_path FILE          a line for each run, naming a raw file for each input (input_list.txt)
  --output_folder_path FOLDER     receives output_<run>_<index>.raw (outputs)
  --method_index N                the method to run (0)
  --input_shape_path FILE         for dynamic shapes: a line such as "1, 3, 8" for each input
  --output_shape_path FILE        the same for the outputs, which are checked against it
  --performance_output_path FILE  receives the mean time of a run, in milliseconds
  --iteration 1, --etdump_path FILE  taken because ExecuTorch's adb helper passes them, and of no effect

LD_LIBRARY_PATH must name the folder that holds libQnnHtp.so.
)";

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

void check(et::Error error, const std::string& action) {
  if (error != et::Error::Ok) {
    fail("cannot ", action, ": ", et::to_string(error));
  }
}

template <typename T>
T take(et::Result<T> result, const std::string& action) {
  check(result.error(), action);
  return std::move(*result);
}

Flags parse_flags(const Words& words) {
  Flags flags = {
      {"--model_path", "model.pte"},
      {"--input_list_path", "input_list.txt"},
      {"--output_folder_path", "outputs"},
      {"--method_index", "0"},
      {"--input_shape_path", ""},
      {"--output_shape_path", ""},
      {"--performance_output_path", ""},
      {"--iteration", "1"},
      {"--etdump_path", ""},
  };
  for (size_t i = 0; i < words.size(); ++i) {
    const size_t equals = words[i].find('=');
    const auto flag = flags.find(words[i].substr(0, equals));
    if (flag == flags.end()) {
      fail("unknown flag ", words[i], ". See --help.");
    }
    if (equals == std::string::npos && i + 1 == words.size()) {
      fail(words[i], " needs a value");
    }
    flag->second = equals == std::string::npos ? words[++i] : words[i].substr(equals + 1);
  }
  return flags;
}

int32_t parse_count(const std::string& text, const std::string& place) {
  int32_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || count < 0) {
    fail(place, ": '", text, "' is not a non-negative integer");
  }
  return count;
}

std::ifstream open_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || fs::is_directory(path)) {
    fail("cannot read ", path);
  }
  return file;
}

void write_file(const fs::path& path, const void* data, size_t size) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(data), size);
  file.close();
  if (!file) {
    fail("cannot write ", path);
  }
}

std::vector<Words> read_lines(const fs::path& path, char separator = ' ') {
  std::vector<Words> lines;
  auto file = open_file(path);
  for (std::string line; std::getline(file, line);) {
    std::replace(line.begin(), line.end(), separator, ' ');
    std::istringstream words(line);
    lines.emplace_back(std::istream_iterator<std::string>(words), std::istream_iterator<std::string>());
  }
  return lines;
}

// No file gives no shapes, which means those of the program.
std::vector<Shape> read_shapes(const std::string& path, size_t count) {
  std::vector<Shape> shapes;
  if (path.empty()) {
    return shapes;
  }
  for (const Words& line : read_lines(path, ',')) {
    Shape& shape = shapes.emplace_back();
    for (const std::string& size : line) {
      shape.push_back(parse_count(size, path));
    }
  }
  if (shapes.size() != count) {
    fail(path, " has ", shapes.size(), " shapes, but the method needs ", count);
  }
  return shapes;
}

Bytes read_input(const fs::path& path, size_t index, size_t size) {
  auto file = open_file(path);
  if (fs::file_size(path) != size) {
    fail(path, " has ", fs::file_size(path), " bytes, but input ", index, " takes ", size);
  }
  Bytes bytes(size);
  if (!file.read(reinterpret_cast<char*>(bytes.data()), size)) {
    fail("cannot read ", path);
  }
  return bytes;
}

template <typename T>
T read_scalar(const fs::path& path, size_t index) {
  T value;
  std::memcpy(&value, read_input(path, index, sizeof(T)).data(), sizeof(T));
  return value;
}

TensorPtr read_tensor(const fs::path& path, size_t index, const et::TensorInfo& info, const Shape* given) {
  const Shape bound(info.sizes().begin(), info.sizes().end());
  const Shape& shape = given ? *given : bound;
  if (!std::equal(shape.begin(), shape.end(), bound.begin(), bound.end(), std::less_equal<>())) {
    fail("the shape given for input ", index, " has another rank than the program's, or exceeds its bounds");
  }
  size_t size = et::elementSize(info.scalar_type());
  for (const auto extent : shape) {
    size *= extent;
  }
  const std::vector<executorch::aten::DimOrderType> order(info.dim_order().begin(), info.dim_order().end());
  return executorch::extension::make_tensor_ptr(shape, read_input(path, index, size), order, {}, info.scalar_type());
}

// The values of one run. An EValue does not own its tensor, so the tensors are kept beside them.
struct Inputs {
  std::vector<et::EValue> values;
  std::vector<TensorPtr> tensors;
};

Inputs read_inputs(const et::MethodMeta& method, const Words& files, const std::vector<Shape>& shapes) {
  if (files.size() != method.num_inputs()) {
    fail("a line of the input list names ", files.size(), " files, but the method takes ", method.num_inputs());
  }
  Inputs inputs;
  for (size_t i = 0; i < files.size(); ++i) {
    switch (take(method.input_tag(i), "inspect an input")) {
      case et::Tag::Tensor: {
        const auto info = take(method.input_tensor_meta(i), "inspect an input");
        inputs.tensors.push_back(read_tensor(files[i], i, info, shapes.empty() ? nullptr : &shapes[i]));
        inputs.values.emplace_back(*inputs.tensors.back());
        break;
      }
      // A Python scalar is stored as torch.tensor() would hold it.
      case et::Tag::Int:
        inputs.values.emplace_back(read_scalar<int64_t>(files[i], i));
        break;
      case et::Tag::Double:
        inputs.values.emplace_back(static_cast<double>(read_scalar<float>(files[i], i)));
        break;
      case et::Tag::Bool:
        inputs.values.emplace_back(read_scalar<uint8_t>(files[i], i) != 0);
        break;
      default:
        fail("input ", i, " is neither a tensor nor a number");
    }
  }
  return inputs;
}

void write_outputs(
    const std::vector<et::EValue>& outputs, const std::vector<Shape>& shapes, const fs::path& folder, size_t run) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].isTensor()) {
      fail("output ", i, " is not a tensor");
    }
    const auto& tensor = outputs[i].toTensor();
    if (!shapes.empty() && shapes[i] != Shape(tensor.sizes().begin(), tensor.sizes().end())) {
      fail("output ", i, " does not have the shape that --output_shape_path gives");
    }
    const auto name = "output_" + std::to_string(run) + "_" + std::to_string(i) + ".raw";
    write_file(folder / name, tensor.const_data_ptr(), tensor.nbytes());
  }
}

std::string method_name(Module& module, size_t index) {
  const size_t count = module.program()->num_methods();
  if (index >= count) {
    fail("--method_index is ", index, ", but the program's last method is ", count - 1);
  }
  return take(module.program()->get_method_name(index), "name the method");
}

void run(const Flags& flags) {
  const std::string& model_path = flags.at("--model_path");
  if (flags.at("--iteration") != "1") {
    fail("--iteration must be 1");
  }
  open_file(model_path);
  Module module(model_path);
  check(module.load(et::Program::Verification::InternalConsistency), "load " + model_path + " as a .pte");
  const std::string name = method_name(module, parse_count(flags.at("--method_index"), "--method_index"));
  const auto method = take(module.method_meta(name), "inspect " + name);

  const auto input_shapes = read_shapes(flags.at("--input_shape_path"), method.num_inputs());
  const auto output_shapes = read_shapes(flags.at("--output_shape_path"), method.num_outputs());
  auto runs = read_lines(flags.at("--input_list_path"));
  if (method.num_inputs() > 0) {
    runs.erase(std::remove(runs.begin(), runs.end(), Words()), runs.end());
  }
  if (runs.empty()) {
    fail(flags.at("--input_list_path"), " lists no inputs");
  }
  for (const Words& files : runs) {
    read_inputs(method, files, input_shapes);  // A bad file is found before any output is replaced.
  }

  check(module.load_method(name), "load " + name + " (is libQnnHtp.so on LD_LIBRARY_PATH?)");
  const fs::path folder = flags.at("--output_folder_path");
  fs::create_directories(folder);
  std::chrono::duration<double, std::milli> elapsed{0};
  for (size_t i = 0; i < runs.size(); ++i) {
    const Inputs inputs = read_inputs(method, runs[i], input_shapes);
    const auto start = std::chrono::steady_clock::now();
    const auto outputs = take(module.execute(name, inputs.values), "run " + name);
    elapsed += std::chrono::steady_clock::now() - start;
    write_outputs(outputs, output_shapes, folder, i);
  }

  const std::string mean = std::to_string(elapsed.count() / runs.size());
  std::cout << "Runs: " << runs.size() << ". Mean time: " << mean << " ms.\n";
  if (const std::string& path = flags.at("--performance_output_path"); !path.empty()) {
    write_file(path, mean.data(), mean.size());
  }
}

}  // namespace

int main(int argc, char** argv) {
  const Words words(argv + 1, argv + argc);
  if (std::count(words.begin(), words.end(), "--help")) {
    std::cout << kUsage;
    return 0;
  }
  try {
    run(parse_flags(words));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "qnn_executor_runner: " << error.what() << "\n";
    return 1;
  }
}
