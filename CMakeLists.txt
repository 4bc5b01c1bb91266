# Builds the C++ runner against the installed ExecuTorch wheel. `make runner` runs this.
cmake_minimum_required(VERSION 3.28) # Older versions write the wheel's $ORIGIN runtime paths wrongly.
project(etnpu LANGUAGES CXX)

if(NOT executorch_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution; print(distribution('executorch').locate_file('executorch'))"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no executorch. Pass -DPython_EXECUTABLE=<the Python that has>.")
  endif()
endif()
find_package(executorch REQUIRED CONFIG HINTS "${wheel}/share/cmake")

# ExecuTorch's test suites look for the binary at this path under the build folder.
set(runner_folder examples/qualcomm/executor_runner)
add_executable(qnn_executor_runner ${runner_folder}/qnn_executor_runner.cpp)
set_target_properties(qnn_executor_runner PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${runner_folder})
target_compile_features(qnn_executor_runner PRIVATE cxx_std_17)
target_compile_options(qnn_executor_runner PRIVATE -Wall -Wextra)
target_link_libraries(
  qnn_executor_runner PRIVATE
  executorch::runtime executorch::kernels_optimized executorch::kernels_quantized executorch::backend_qnn)

# The tutorial's program.
add_executable(classify examples/app/classify.cpp)
target_compile_features(classify PRIVATE cxx_std_17)
target_link_libraries(classify PRIVATE executorch::runtime executorch::kernels_optimized executorch::backend_qnn)
