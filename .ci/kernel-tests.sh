#!/usr/bin/env bash
# The tests that .ci/kernels.sh runs in the virtual machine. All run even after a failure.
export PYTEST_SANDBOX_TEST_STRICT=1 # an unavailable mechanism fails instead of skipping
status=0

# check_denial_and_reset PHRASE [OPTION...]: the output must have PHRASE. The denial must be reported
# and fail the run, and the reset must need no new sandbox.
check_denial_and_reset() {
    local log=~/denial.log
    touch ~/host.txt
    (cd fixtures/kernel && python -m pytest -v --sandbox-provider=native --sandbox-scope=function "${@:2}") | tee $log
    local exit_status=${PIPESTATUS[0]} output=$(<$log)
    [[ $exit_status = 1 && $output = *"file ~/host.txt, requested at"*"= 3 passed, run failed by sandbox denials"* &&
        $output = *"$1"* && $output != *"needed a new sandbox"* ]]
}

for mechanism in landlock namespaces; do
    export PYTEST_SANDBOX_NATIVE=$mechanism
    check_denial_and_reset "ran on native ($mechanism" || { echo "FAILED: fixtures/kernel on $mechanism" && status=1; }
    python -m pytest fixtures/demo --sandbox-provider=auto || status=1
done
check_denial_and_reset "workers were forked" --sandbox-workers=2 || { echo "FAILED: forking" && status=1; }
unset PYTEST_SANDBOX_NATIVE
python -m pytest -v --tb=short -ra tests/providers/native/test_conformance.py::Test{Landlock,Namespaces} || status=1
exit $status
