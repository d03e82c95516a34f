set(python_tests ${CMAKE_CURRENT_SOURCE_DIR}/python)
set(pytest env PYTHONPATH=${PROJECT_BINARY_DIR}/python ${Python_EXECUTABLE} -m pytest -q --tb=short)

# Importing PyTorch takes seconds, so files share a process.
function(add_python_test name)
  list(TRANSFORM ARGN REPLACE .+ ${python_tests}/test_\\0.py)
  add_test(NAME python.${name} COMMAND ${pytest} ${ARGN})
endfunction()

include(${PROJECT_SOURCE_DIR}/third_party/fuse.cmake)
if(fuse3_FOUND)
  add_executable(odd_mount checkpoint/odd_mount.c)
  target_link_libraries(odd_mount PRIVATE third_party::fuse3)
endif()
add_executable(restarted_program launch/restarted_program.cpp)
target_link_libraries(restarted_program PRIVATE shardwise)

add_python_test(package arrays file_systems imports rpc spawn)
add_python_test(distributed backend messages samplers)
add_python_test(shard
  cases checkpoints compat costs loops names optimizers released shard stage3 streams)
add_python_test(guards buffers fewer_bits jobs memory mixed_precision saving silent_faults)
add_python_test(regrouping regrouping snapshots)
add_python_test(restarts restarts stalls)
add_python_test(loops any_gradients any_loop any_optimizer_state any_program any_weights)
add_python_test(lightning lightning manual troubleshooting)
add_python_test(tutorial tutorial)
add_python_test(trainer accelerate docstrings trainer)
add_python_test(trainer_snapshots
  data_identity trainer_identity trainer_random_data trainer_snapshots)
add_python_test(pretrained deferred pretrained published)
add_python_test(examples examples)
add_python_test(architectures architectures)
add_cuda_test(python.cuda 2 env TEST_DEVICE=cuda ${pytest} ${python_tests}/test_cuda.py)
add_machines_test(python.machines 2 ${pytest} ${python_tests}/test_machines.py
  ${python_tests}/test_fewer_bits.py -k "machines.py or compress or forward_pass")
add_machines_test(python.restarts.machines 3 ${pytest} ${python_tests}/test_lost_machines.py)
