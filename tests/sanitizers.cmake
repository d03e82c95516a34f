# What tools/sanitize runs.
add_custom_target(sanitized_tests)
# Unoptimized code compiles quickest, but the vector loops are too slow that way. Optimized, they
# take minutes to compile with these checks.
set(loops codec combine encoded_update norm sum update)
list(TRANSFORM loops REPLACE .+ ${PROJECT_SOURCE_DIR}/kernels/host/\\0.cpp)
set(options -O1 -fno-sanitize=pointer-overflow,alignment,null,object-size,vptr,function)
if(SHARDWISE_SANITIZER STREQUAL address)
  list(APPEND options -fsanitize-address-outline-instrumentation
    -fno-sanitize-address-use-after-scope -mllvm -asan-stack=0)
endif()
set_source_files_properties(${loops} TARGET_DIRECTORY shardwise_objects
  PROPERTIES COMPILE_OPTIONS "${options}")
# It works out the expected values, which is most of what some suites do.
target_compile_options(test_support PRIVATE -O2)

# These measure memory, which a sanitizer inflates, or only repeat the same paths at length.
set(left_out "HugeCounts.*:CutLink.*:*NotGrow*:*TakeNoMemory*:*NeedsNoRoom*:*LittleMemory*")
string(APPEND left_out ":HostResharding.*")

if(SHARDWISE_SANITIZER STREQUAL thread)  # These are long, and have no threads that the rest lack.
  string(APPEND left_out ":Collectives.*:SharedMemory.*:HostDamage.*:Consolidation.*")
  # TSan cannot follow the child of a process that has threads.
  string(APPEND left_out ":Endpoint.IsNotInherited*")
  # In these a rank serves reads to a peer on its own machine. The collective that orders those
  # before its next write passes through that peer's process, where TSan cannot see. The other tests
  # of compression have one rank on each machine, and take the same paths.
  string(APPEND left_out ":Compression.GradientsAreSummed*:Compression.WeightsFollow*")
  string(APPEND left_out ":Compression.StageThree*:Compression.ARunRepeats*")
endif()

# add_sanitized_test(SUITE [FILTER]): the filter names more tests to leave out.
function(add_sanitized_test suite)
  add_dependencies(sanitized_tests ${suite}_tests)
  add_test(NAME sanitized.${suite} COMMAND ${suite}_tests --gtest_filter=-${left_out}:${ARGN})
endfunction()

add_sanitized_test(comm Hierarchy.TakesEveryType*:*ManyMoreRanks*:Collectives.WorkWithEach*:Collectives.WorkOn*)
add_sanitized_test(multinode ManyRanks.*)
add_sanitized_test(rpc)
add_sanitized_test(engine)
add_sanitized_test(checkpoint Crash.*:Reading.TakesOnly*)
add_sanitized_test(kernel)
if(SHARDWISE_SANITIZER STREQUAL address)
  add_sanitized_test(api)
  add_sanitized_test(fuzz)
  add_sanitized_test(spawn)
  add_sanitized_test(sampler *WhereItsAlgorithmChanges*:*EquallyOften:*InALargeSet)
  add_sanitized_test(training *Training.*)
endif()
