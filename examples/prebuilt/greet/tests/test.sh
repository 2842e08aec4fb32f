#!/bin/bash
logs=${TRIALFLOW_LOGS_DIR:-/logs}/verifier

if grep -qx hello greeting.txt; then echo 1; else echo 0; fi >"$logs/reward.txt"
